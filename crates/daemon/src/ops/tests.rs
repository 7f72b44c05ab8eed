//! The audit log, events and usage, with no VM.
