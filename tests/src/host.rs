//! Looking at the emulated host, and making trouble on it. These mean something only while no other test runs.

use crate::{cli, client, eventually, home, on_host};

/// Everything on the emulated host that a sandbox could leave behind, one thing a line.
pub fn host_inventory() -> String {
    on_host(
        "grep -l '^firecracker\\|^jailer' /proc/[0-9]*/comm 2>/dev/null
        cut -d' ' -f5 /proc/1/mountinfo
        for link in /proc/[0-9]*/ns/net /proc/[0-9]*/ns/mnt; do readlink $link; done 2>/dev/null | sort -u
        ls -l /proc/[0-9]*/fd 2>/dev/null | grep -o 'net:.*\\|anon_inode:.userfaultfd.*\\|anon_inode:.pidfd.*\\|/var/lib/sandtree/\\(run\\|jails\\)/.*' | sort
        grep -h pager /proc/[0-9]*/task/*/comm 2>/dev/null
        find /sys/fs/cgroup -type d
        cd /var/lib/sandtree && find jails run logs tmp | sort",
    )
}

/// The store's snapshot files. Collection removes them a moment after nothing needs them.
pub fn stored_files() -> String {
    on_host("cd /var/lib/sandtree && find data flat -type f | sort")
}

/// Waits until what earlier tests let go of is gone, and gives the inventory. It needs a host with no sandboxes.
pub async fn settle() -> String {
    eventually(true, async || {
        let (snapshots, files) = (client().snapshots(Default::default()).await.unwrap().len(), stored_files());
        let counts = [".disk", ".layer"].map(|kind| files.matches(kind).count());
        counts == [snapshots; 2] && on_host("ls /var/lib/sandtree/logs").is_empty()
    })
    .await;
    host_inventory()
}

/// While it lives, the host has room for only so many VMs: the next one fails to get its cgroup.
pub struct VmLimit;

impl VmLimit {
    pub fn allow(vms: u32) -> Self {
        on_host(&format!("echo {} > /sys/fs/cgroup/cgroup.max.descendants", vms + 1));
        Self
    }
}

impl Drop for VmLimit {
    fn drop(&mut self) {
        on_host("echo max > /sys/fs/cgroup/cgroup.max.descendants");
    }
}

/// While it lives, the store's file system is nearly full.
pub struct FullDisk;

impl FullDisk {
    /// Takes more, until only this much is free.
    pub fn leave_mib(&self, mib: u64) {
        on_host(&format!(
            "cd /var/lib/sandtree && fallocate -l $(($(df -k . | awk 'END {{ print $4 }}') / 1024 - {mib}))M filler-{mib}"
        ));
    }
}

impl Drop for FullDisk {
    fn drop(&mut self) {
        on_host("rm -f /var/lib/sandtree/filler-*");
    }
}

/// Signals the daemon once the shell condition `when` holds, and waits until its successor serves.
pub async fn restart_daemon(signal: &'static str, when: String) {
    let script = format!(
        "pid=$(cat /run/daemon.pid); until {when}; do :; done; kill -{signal} $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done"
    );
    tokio::task::spawn_blocking(move || on_host(&script)).await.unwrap();
    eventually(true, async || client().health().await.unwrap_or(false)).await;
}

/// Kills the emulated host, and starts it again. Its port may change, so make new clients.
pub fn power_cut() {
    sandtree_host::emulated::power_cut(&home()).unwrap();
    cli(&["up"]);
}

/// Kills the Firecracker of the sandbox that was created or restored last.
pub fn kill_newest_vm() {
    on_host("kill -9 $(pidof firecracker | tr ' ' '\\n' | sort -n | tail -n 1)");
}
