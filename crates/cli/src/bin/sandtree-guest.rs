//! The guest agent. It is installed beside `sandtree`, which packs it into the guests' initramfs.

fn main() -> std::process::ExitCode {
    sandtree_guest::main()
}
