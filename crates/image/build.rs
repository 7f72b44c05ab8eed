//! The recipes are compiled in, and `include_dir` can't tell Cargo so.

fn main() {
    println!("cargo:rerun-if-changed=../../rootfs");
}
