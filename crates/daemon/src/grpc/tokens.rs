//! TokenService.
