//! End-to-end tests on real VMs.
