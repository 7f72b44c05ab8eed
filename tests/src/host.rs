//! Looking at the host, and making trouble on it. These mean something only while no other test runs.

use std::{collections::HashSet, process::Stdio};

use sandtree_client::{UsageFilter, proto::SnapshotKind};

use sandtree_home::HostProcess;

use crate::{TIME_LIMIT, cli, cli_command, client, eventually, has_containers, home, is_emulated, on_host};

/// The default of `spare_jails`.
pub const SPARE_JAILS: usize = 8;

/// Sets `used` and `spare` to the names of the jails that hold a VM and of those that don't, the latest first.
const JAILS: &str = "used=; spare=
    for root in $(ls -td $STORE/jails/firecracker/*/root 2>/dev/null); do
        vm=${root%/root}; vm=${vm##*/}
        if [ -e $root/disk ]; then used=\"$used $vm\"; elif [ -e $STORE/run/$vm/io/vsock_53 ]; then spare=\"$spare $vm\"; fi
    done";

/// The same for containers. A spare has only its cgroups.
const CONTAINERS: &str = "used=; spare=
    for files in $(ls -td $STORE/run/vm-*/memory/proc 2>/dev/null); do vm=${files%/memory/proc}; used=\"$used ${vm##*/}\"; done
    for vm in $(ls $CGROUP | grep vm-); do [ -e $STORE/containers/$vm ] || spare=\"$spare $vm\"; done";

fn list_instances() -> &'static str {
    if has_containers() { CONTAINERS } else { JAILS }
}

/// How many VMs or containers there are, apart from spares.
pub fn vm_count() -> usize {
    on_host(&format!("{}; echo $used", list_instances())).split_whitespace().count()
}

/// Waits until the daemon has all of its spares, and no instance that is on its way out.
pub fn await_spares() {
    let (list, all) = (list_instances(), if has_containers() { "$CGROUP" } else { "$STORE/jails/firecracker" });
    // A container has its cgroups first, and its network namespace last.
    let whole = match has_containers() {
        true => "[ $(ls -l /proc/$(daemon_pid)/fd 2>/dev/null | grep -c net:) = $(echo $spare $used | wc -w) ]",
        false => "true",
    };
    on_host(&format!(
        "for _ in $(seq 1500); do
            {list}
            [ $(echo $spare | wc -w) = {SPARE_JAILS} ] && ! grep -qs 1 $CGROUP/*/cgroup.freeze \
                && [ $(ls {all} | grep -c vm-) = $(echo $spare $used | wc -w) ] && {whole} && exit
            sleep 0.1
        done
        echo \"spare:$spare; used:$used\" >&2; exit 1"
    ));
}

/// Everything on the host that a sandbox could leave behind, one thing a line. Spare jails are replaced as
/// they are used, so ids and numbers are left out. So are images' drives, a cache that a restart empties.
pub fn host_inventory() -> String {
    await_spares();
    let of_backend = match has_containers() {
        // Other daemons may share this machine, so only what is this one's counts.
        true => "grep -F $STORE/ /proc/self/mountinfo | cut -d' ' -f5
            grep -hs $STORE/containers /sys/block/loop*/loop/backing_file
            ls -l /proc/$(daemon_pid)/fd | grep -o \"net:.*\\|user:.*\\|time:.*\\|anon_inode:.pidfd.*\\|$STORE/\\(run\\|containers\\)/.*\"
            find /sys/fs/cgroup -type d -path \"*/${CGROUP##*/}/*\"
            cat /dev/null $(find $CGROUP -name cgroup.procs) | sed 's/.*/process/'
            cd $STORE && find containers logs && find run -maxdepth 2 ! -name lock ! -path 'run/shared/*' ! -path 'run/programs/*'
            ls run/shared/crun",
        false => "grep -l '^firecracker\\|^jailer' /proc/[0-9]*/comm 2>/dev/null
            cut -d' ' -f5 /proc/1/mountinfo
            stat -L -c 'namespace %i' /proc/[0-9]*/ns/net /proc/[0-9]*/ns/mnt 2>/dev/null | sort -u
            ls -l /proc/[0-9]*/fd 2>/dev/null | grep -o \"net:.*\\|anon_inode:.userfaultfd.*\\|anon_inode:.pidfd.*\\|$STORE/\\(run\\|jails\\)/.*\"
            grep -h pager /proc/[0-9]*/task/*/comm 2>/dev/null
            find /sys/fs/cgroup -type d
            cd $STORE && find jails run logs",
    };
    on_host(&format!(
        "{{ {of_backend}
        find tmp | while read -r file; do head -c 8 $file 2>/dev/null | grep -q SNDTPART || echo $file; done
        }} | sed 's/vm-[0-9a-f]*/vm-/g; s/[0-9]//g' | sort"
    ))
}

/// The store's snapshot files. Collection removes them a moment after nothing needs them.
pub fn stored_files() -> String {
    on_host("cd $STORE && find data flat -type f | sort")
}

/// Waits until what earlier tests let go of is gone, and gives the inventory. It needs a host with no sandboxes.
pub async fn settle() -> String {
    eventually(true, async || {
        let (mut snapshots, mut orphans) = (HashSet::new(), false);
        for usage in client().usage(UsageFilter::default().all_tenants()).await.unwrap() {
            let client = client().with_tenant(&usage.tenant).unwrap();
            let templates = client.templates().await.unwrap();
            for snapshot in client.snapshots(Default::default()).await.unwrap() {
                // A deleted template's root is listed until it is collected.
                orphans |= snapshot.kind() == SnapshotKind::Template
                    && templates.iter().all(|template| template.name != snapshot.template);
                snapshots.insert(snapshot.id);
            }
        }
        let files = stored_files();
        let counts = [".disk", ".layer"].map(|kind| files.matches(kind).count());
        !orphans && counts == [snapshots.len(); 2] && on_host("ls $STORE/logs").is_empty()
    })
    .await;
    host_inventory()
}

/// While it lives, the host has room for only so many VMs: the next one fails to get its cgroup.
/// The spare jails are killed, so the daemon must also find that it can use none of them.
pub struct VmLimit;

impl VmLimit {
    pub fn allow(vms: u32) -> Self {
        await_spares();
        on_host(&format!(
            "echo {} > /sys/fs/cgroup/cgroup.max.descendants; {JAILS}
            for vm in $spare; do
                kill -9 $(cat /sys/fs/cgroup/sandtree-*/$vm/cgroup.procs)
                until grep -q 'populated 0' /sys/fs/cgroup/sandtree-*/$vm/cgroup.events; do sleep 0.1; done
            done",
            vms + 1
        ));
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
            "cd $STORE && fallocate -l $(($(df -k . | awk 'END {{ print $4 }}') / 1024 - {mib}))M filler-{mib}"
        ));
    }
}

impl Drop for FullDisk {
    fn drop(&mut self) {
        on_host("rm -f $STORE/filler-*");
    }
}

/// Signals the daemon once the shell condition `when` holds, and has another start on the same launch file.
pub fn end_daemon(signal: &str, when: &str) {
    on_host(&format!(
        "pid=$(daemon_pid); until {when}; do :; done; kill -{signal} $pid; while kill -0 $pid 2>/dev/null; do sleep 0.05; done"
    ));
    // Outside an emulated host, the supervisor takes a clean end for the operator's wish.
    if signal == "TERM" && !is_emulated() {
        assert!(home().process(HostProcess::NativeSupervisor).is_none_or(|old| old.ends_within(TIME_LIMIT)));
        let mut supervisor = cli_command(&["host-role", "native-supervisor"]);
        let mut supervisor = supervisor.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        home().record(HostProcess::NativeSupervisor, supervisor.id()).unwrap();
        std::thread::spawn(move || supervisor.wait());
    }
}

/// As [`end_daemon`], and waits until its successor serves.
pub async fn restart_daemon(signal: &'static str, when: String) {
    tokio::task::spawn_blocking(move || end_daemon(signal, &when)).await.unwrap();
    eventually(true, async || client().health().await.unwrap_or(false)).await;
}

/// Kills the emulated host, and starts it again. Its port may change, so make new clients.
pub fn power_cut() {
    sandtree_home::emulated::power_cut(&home()).unwrap();
    cli(&["up"]);
}

/// Kills the Firecracker, or the guest agent's container, of the sandbox that was created or restored last.
pub fn kill_newest_vm() {
    let (list, cgroup) = (list_instances(), if has_containers() { "$1/agent" } else { "$1" });
    on_host(&format!("{list}; set -- $used; kill -9 $(cat $CGROUP/{cgroup}/cgroup.procs)"));
}
