//! Starts a new guest agent under crun.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsFd, AsRawFd},
    process::Child,
};

use sandtree_backend::InstanceId;
use sandtree_proto::guest::v1::container::PROGRAMS;
use serde_json::{Value, json};

use crate::{
    cgroups::Cgroups,
    mounts::{Bind, Root},
    programs::LOADER,
    stage::{self, Stage},
    user_namespace::{IDS, Namespaces},
};

const SYSCALLS: &str = include_str!("../../../kernels/container-syscalls");
/// They hold only over the container's own users, files and processes.
const CAPABILITIES: [&str; 14] = [
    "CAP_AUDIT_WRITE",
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_NET_BIND_SERVICE",
    // Without it, a program that is marked as needing it, such as `ping`, would not start.
"CAP_NET_RAW",
"CAP_SETFCAP",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_CHROOT",
    "CAP_SYS_PTRACE",
];

pub struct Launch<'a> {
    pub id: InstanceId,
    /// The host's id of its root user.
    pub root: u32,
    /// The guest agent's argument.
    pub mode: &'a str,
    pub binds: &'a [Bind],
    pub namespaces: &'a Namespaces,
}

fn seccomp() -> Value {
    let names: Vec<_> =
        SYSCALLS.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace).collect();
    let allow_with = |name: &str, values: &[i32]| {
        let args: Vec<_> = (0..)
            .zip(values)
            .filter(|(_, value)| **value >= 0)
            .map(|(index, value)| json!({ "index": index, "value": value, "op": "SCMP_CMP_EQ" }))
            .collect();
        json!({ "names": [name], "action": "SCMP_ACT_ALLOW", "args": args })
    };
    let mut rules = vec![json!({ "names": names, "action": "SCMP_ACT_ALLOW" })];
    // Other families, such as vsock, are not held by a network namespace. -1 is any value.
    rules.extend([libc::AF_UNIX, libc::AF_INET, libc::AF_INET6].map(|family| allow_with("socket", &[family])));
    rules.push(allow_with("socketpair", &[libc::AF_UNIX]));
rules.extend([libc::NETLINK_ROUTE, libc::NETLINK_SOCK_DIAG].map(|it| allow_with("socket", &[libc::AF_NETLINK, -1, it])),
    );
    // `sudo` and `su` go on only if the audit socket fails as it does on a kernel without one.
    let audit = allow_with("socket", &[libc::AF_NETLINK, -1, libc::NETLINK_AUDIT]);
    rules.push(json!({ "names": ["socket"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::EPROTONOSUPPORT, "args": audit["args"] }));
    // Debuggers turn off address randomisation, and ask what is set.
    rules.extend([0, libc::ADDR_NO_RANDOMIZE].map(|persona| allow_with("personality", &[persona])));
    rules.push(json!({ "names": ["personality"], "action": "SCMP_ACT_ALLOW", "args": [{ "index": 0, "value": u32::MAX, "op": "SCMP_CMP_EQ" }] }));
    json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": libc::ENOSYS,
        "architectures": ["SCMP_ARCH_X86_64"],
        // Older kernels would otherwise turn on a mitigation that slows every program, and that Docker leaves off too.
        "flags": ["SECCOMP_FILTER_FLAG_SPEC_ALLOW"],
        "syscalls": rules,
    })
}

fn config(Launch { root, mode, binds, namespaces, .. }: &Launch<'_>) -> Value {
    let kernel = |kind: &str, target: &str, options: &[&str]| json!({ "type": kind, "source": kind, "destination": target, "options": ([&["nosuid", "noexec"], options].concat()) });
    let bind = |Bind { target, source, writable }: &Bind| {
        // None may be less strict than its source, or CRIU would be refused it in a user namespace.
        let mut options = vec!["bind", if *writable { "rw" } else { "ro" }, "nosuid"];
        options.extend((target != "/dev").then_some("nodev"));
        options.extend(target.starts_with("/sys/fs/cgroup").then_some("noexec"));
        json!({ "type": "bind", "source": source, "destination": target, "options": options })
    };
    let mut mounts = vec![kernel("proc", "/proc", &["nodev"])];
    mounts.extend(binds.iter().map(bind));
    mounts.push(kernel("devpts", "/dev/pts", &["newinstance", "gid=5", "mode=620", "ptmxmode=666", "max=512"]));
    mounts.push(kernel("mqueue", "/dev/mqueue", &["nodev"]));
    let join = |kind, file: &File| json!({ "type": kind, "path": format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()) });
    let joined = [join("user", &namespaces.user), join("time", &namespaces.time)];
    let new = ["pid", "mount", "network", "ipc", "uts"].map(|kind| json!({ "type": kind }));
    let ids = json!([{ "containerID": 0, "hostID": root, "size": IDS }]);
    json!({
    "ociVersion": "1.1.0",
           "root": { "path": stage::path("root") },
           "process": {
               "args": [format!("{PROGRAMS}/{LOADER}"), "--library-path", PROGRAMS, format!("{PROGRAMS}/sandtree-guest"), mode],
               // Without it, crun would look in the image's `/etc/passwd`.
               "env": ["HOME=/"],
               "cwd": "/",
               "user": { "uid": 0, "gid": 0 },
               "capabilities": { "bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES },
               // The daemon may be shielded from the kernel's killer, and its containers must not be.
               "oomScoreAdj": 0,
           },
           "mounts": mounts,
           "linux": {
               "namespaces": ([&joined[..], &new].concat()),
               "uidMappings": ids,
               "gidMappings": ids,

               "readonlyPaths": ["/proc/sys"],
               "seccomp": seccomp()},
       })
}

/// The child ends once the guest agent runs. Both write to `console`.
pub fn spawn(stage: Stage, launch: &Launch<'_>, root: &Root, console: &File, cgroups: &Cgroups) -> io::Result<Child> {
    fs::write(stage::path("config.json"), config(launch).to_string())?;

    let entrances = cgroups.entrances(true)?;
    // crun refuses some hybrid hosts, even when it is to leave cgroups alone.
    stage::bind(cgroups.top(), "/sys/fs/cgroup".as_ref())?;
    let mut crun = stage.command("crun");
    crun.args(["--root", "/run/crun", "--cgroup-manager", "disabled", "run", "--detach", "--no-new-keyring"]);
    crun.args(["--preserve-fds", "2", &launch.id.to_string()]);
    crun.stdin(console.try_clone()?).stdout(console.try_clone()?).stderr(console.try_clone()?);
    stage.spawn(crun, &[root.upper.as_fd(), root.merged.as_fd()], entrances)
}
