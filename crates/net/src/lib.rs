//! A network namespace and a tap for each VM.
