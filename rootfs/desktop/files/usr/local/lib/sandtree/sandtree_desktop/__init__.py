"""The screen, pointer and keyboard, for the daemon. `crates/daemon/src/grpc/desktop.rs` is the other side."""
