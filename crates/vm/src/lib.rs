//! One jailed Firecracker.
