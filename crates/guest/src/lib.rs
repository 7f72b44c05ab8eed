//! PID 1 and the vsock agent of a Sandtree guest.
