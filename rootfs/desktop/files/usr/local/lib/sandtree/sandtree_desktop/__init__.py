"""The screen, pointer and keyboard, for the daemon. `crates/daemon/src/api/desktop.rs` is the other side."""
