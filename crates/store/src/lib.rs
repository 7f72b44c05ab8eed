//! Sandtree's catalog, snapshot tree, memory layers and disks.
