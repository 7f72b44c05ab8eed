//! What the engines need of this machine's kernel, and the advice in Firecracker's `docs/prod-host-setup.md`.

use std::{fs, path::Path};

use super::Check;

/// The first two hold the storage pool. The others steer a guest's connections to the egress proxy.
const MODULES: [&str; 6] = ["loop", "xfs", "nf_tables", "nfnetlink_queue", "nft_queue", "nft_tproxy"];

/// Beside those: a container's root and link, and what CRIU reads its sockets with.
const CONTAINER_MODULES: [&str; 8] =
    ["ext4", "squashfs", "overlay", "veth", "unix_diag", "tcp_diag", "netlink_diag", "nf_conntrack_netlink"];

fn read(root: &Path, path: &str) -> String {
    fs::read_to_string(root.join(path)).unwrap_or_default().trim().to_owned()
}

fn modules(root: &Path, wanted: &[&str]) -> Check {
    let release = read(root, "proc/sys/kernel/osrelease");
    let listed = ["dep", "builtin"].map(|list| read(root, &format!("lib/modules/{release}/modules.{list}"))).join("\n");
    let has = |name: &str| root.join("sys/module").join(name).exists() || listed.contains(&format!("/{name}.ko"));
    // The queue of iptables does as well.
    let is_met = |name: &&str| has(name) || *name == "nft_queue" && has("nft_compat") && has("xt_NFQUEUE");
    let missing: Vec<_> = wanted.iter().copied().filter(|name| !is_met(name)).collect();
    let text = format!("Linux {release} lacks {}; boot the distribution's standard kernel", missing.join(", "));
    match (missing.is_empty(), listed.trim().is_empty()) {
        (true, _) => Check::good("modules", wanted.join(", ")),
        // It can load none, so the start shows what it has.
        _ if root.join("proc/self").exists() && !root.join("proc/modules").exists() => {
            Check::good("modules", "built in")
        }
        (false, false) => Check::fault("modules", text),
        // A kernel that has everything built in need not say so anywhere.
        (false, true) => Check::warning("modules", format!("{text}, unless they are built in")),
    }
}

/// Looks at the machine whose `/` is `root`. Choosing the engine has checked the kernel's version and its cgroups.
pub(crate) fn for_containers(root: &Path) -> Vec<Check> {
    let watchers: u32 = read(root, "proc/sys/fs/inotify/max_user_instances").parse().unwrap_or(0);
    let advice = "raise that with `sysctl fs.inotify.max_user_instances=8192`";
    vec![
        match root.join("dev/loop-control").exists() {
            true => Check::good("device", "/dev/loop-control"),
            false => Check::fault("device", "/dev/loop-control is missing; run `sudo modprobe loop`"),
        },
        modules(root, &[&MODULES[..], &CONTAINER_MODULES].concat()),
        match watchers {
            1024.. => Check::good("inotify", format!("{watchers} instances")),
            _ => Check::warning("inotify", format!("all sandboxes and root share {watchers} file watchers; {advice}")),
        },
    ]
}

/// Looks at the machine whose `/` is `root`.
pub(crate) fn for_firecracker(root: &Path) -> Vec<Check> {
    let read = |path: &str| read(root, path);
    let mut checks = Vec::new();

    let devices = [
        ("dev/kvm", "run `sudo modprobe kvm_intel` or `sudo modprobe kvm_amd`"),
        ("dev/net/tun", "run `sudo modprobe tun`"),
        (
            "dev/userfaultfd",
            "boot Linux 6.1 or later (on Ubuntu 22.04, `sudo apt-get install linux-generic-hwe-22.04`)",
        ),
    ];
    checks.extend(devices.map(|(path, fix)| match root.join(path).exists() {
        true => Check::good("device", format!("/{path}")),
        false => Check::fault("device", format!("/{path} is missing; {fix}")),
    }));

    let controllers = read("sys/fs/cgroup/cgroup.controllers");
    let has_controllers = ["cpu", "memory", "pids"].iter().all(|name| controllers.split(' ').any(|has| has == *name));
    checks.push(if !has_controllers {
        let fix = "boot with systemd.unified_cgroup_hierarchy=1";
        Check::fault("cgroups", format!("/sys/fs/cgroup is not version 2 with cpu, memory and pids; {fix}"))
    } else if root.join("sys/fs/cgroup/cgroup.type").exists() {
        // Every cgroup but the machine's root has that file.
        Check::fault("cgroups", "this is a container's cgroup; run on the host, or share its cgroup namespace")
    } else {
        Check::good("cgroups", "version 2, with cpu, memory and pids")
    });

    let release = read("proc/sys/kernel/osrelease");
    checks.push(modules(root, &MODULES));

    let vulnerabilities =
        fs::read_dir(root.join("sys/devices/system/cpu/vulnerabilities")).into_iter().flatten().flatten();
    let open =
        vulnerabilities.filter(|file| fs::read_to_string(file.path()).is_ok_and(|text| text.starts_with("Vulnerable")));
    let mut open: Vec<_> = open.map(|file| file.file_name().display().to_string()).collect();
    open.sort();
    let unmitigated = format!("the CPU is open to {}; update its microcode and the kernel", open.join(", "));
    let arguments = read("proc/cmdline");
    let has_argument = |start: &str| arguments.split(' ').any(|word| word.starts_with(start));

    let recommendations = [
        (
            "SMT",
            read("sys/devices/system/cpu/smt/active") == "1",
            "tenants can share a core, and spy on each other; boot with `nosmt`",
        ),
        (
            "page merging",
            read("sys/kernel/mm/ksm/run") == "1",
            "it shows tenants each other's pages; write 0 to /sys/kernel/mm/ksm/run",
        ),
        ("swap", read("proc/swaps").lines().count() > 1, "guests' memory can end up on disk; run `swapoff -a`"),
        ("mitigations", !open.is_empty(), &unmitigated),
        (
            "serial console",
            has_argument("console=ttyS") && !has_argument("quiet"),
            "kernel messages on it slow every restore; boot with `quiet loglevel=1`",
        ),
        (
            "timer floor",
            read("sys/module/kvm/parameters/min_timer_period_us").parse().is_ok_and(|period: u32| period < 200),
            "a guest's timer can flood the host; load kvm with min_timer_period_us=200 or more",
        ),
        (
            "VM start",
            !read("proc/mounts").contains("favordynmods") && release.starts_with("6.1."),
            "Linux 6.1 starts VMs slowly; run `mount -o remount,favordynmods /sys/fs/cgroup`",
        ),
    ];
    checks.extend(recommendations.map(|(subject, is_unmet, advice)| match is_unmet {
        true => Check::warning(subject, advice),
        false => Check::good(subject, "as Firecracker advises"),
    }));
    checks
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::Severity;

    const HEALTHY: [(&str, &str); 12] = [
        ("dev/kvm", ""),
        ("dev/net/tun", ""),
        ("dev/userfaultfd", ""),
        ("sys/fs/cgroup/cgroup.controllers", "cpuset cpu io memory pids\n"),
        ("sys/devices/system/cpu/vulnerabilities/mds", "Not affected\n"),
        ("proc/swaps", "Filename Type\n"),
        ("proc/cmdline", "console=ttyS0 quiet\n"),
        ("proc/sys/kernel/osrelease", "6.1.0\n"),
        ("proc/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0\n"),
        ("sys/module/nf_tables/refcnt", "1\n"),
        (
            "lib/modules/6.1.0/modules.builtin",
            "kernel/net/netfilter/nfnetlink_queue.ko\nkernel/loop.ko\nkernel/xfs.ko\n",
        ),
        ("lib/modules/6.1.0/modules.dep", "kernel/nft_queue.ko.xz:\nkernel/nft_tproxy.ko.xz:\n"),
    ];

    fn findings(files: &[(&str, &str)]) -> Vec<(&'static str, Severity)> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        let found = for_firecracker(root.path()).into_iter().map(|check| (check.subject, check.severity));
        found.filter(|(_, severity)| *severity != Severity::Good).collect()
    }

    #[test]
    fn each_unmet_recommendation_is_one_warning() {
        assert_eq!(findings(&HEALTHY), []);
        for (subject, path, text) in [
            ("SMT", "sys/devices/system/cpu/smt/active", "1\n"),
            ("page merging", "sys/kernel/mm/ksm/run", "1\n"),
            ("swap", "proc/swaps", "Filename Type\n/swap file\n"),
            ("mitigations", "sys/devices/system/cpu/vulnerabilities/mds", "Vulnerable: no microcode\n"),
            ("serial console", "proc/cmdline", "ro console=ttyS0,115200\n"),
            ("timer floor", "sys/module/kvm/parameters/min_timer_period_us", "0\n"),
            ("VM start", "proc/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0\n"),
        ] {
            assert_eq!(findings(&[&HEALTHY[..], &[(path, text)]].concat()), [(subject, Severity::Warning)]);
        }
    }

    #[test]
    fn a_missing_device_controller_or_module_is_a_fault() {
        assert_eq!(findings(&HEALTHY[1..]), [("device", Severity::Fault)]);
        let no_cpu = [&HEALTHY[..], &[("sys/fs/cgroup/cgroup.controllers", "cpuset memory pids")]].concat();
        assert_eq!(findings(&no_cpu), [("cgroups", Severity::Fault)]);
        let no_tproxy = [&HEALTHY[..], &[("lib/modules/6.1.0/modules.dep", "kernel/nft_queue.ko.xz:\n")]].concat();
        assert_eq!(findings(&no_tproxy), [("modules", Severity::Fault)]);
        assert_eq!(findings(&HEALTHY[..10]), [("modules", Severity::Warning)], "nothing lists this kernel's modules");
    }
}
