"""The code interpreter's side in the guest. `rootfs/README.md` describes it."""
