//! Starts a process without copying the agent and without waiting for it.
//!
//! `fork` would make every page of the agent fault again, and `vfork` would stop the event loop for as long as an
//! exec hangs. So the child shares the agent's memory, runs beside it on a stack of its own, and is born in its
//! cgroup. Until it execs it may only read its [`ExecPlan`] and make raw system calls: no allocation, no libc, no
//! thread-local storage, no panic.

use std::{
    ffi::{CString, c_char},
    io,
    mem::{ManuallyDrop, MaybeUninit},
    os::fd::{AsRawFd, BorrowedFd, RawFd},
    rc::Rc,
};

use tokio::{io::AsyncReadExt, net::unix::pipe};

use super::arch::{self, syscall};
use crate::dumpable::SharedMemory;

const CLONE_VM: u64 = 0x100;
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;
const TIOCSCTTY: usize = 0x540e;
const REPORT_FD: usize = 3;

/// A null-terminated array of C strings.
pub struct CStringArray {
    _owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStringArray {
    pub fn new(owned: Vec<CString>) -> Self {
        let pointers = owned.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect();
        Self { _owned: owned, pointers }
    }
}

pub struct ExecPlan {
    /// Where the program may be, in order.
    pub candidates: Vec<CString>,
    /// Whether those came from PATH.
    pub searched: bool,
    pub argv: CStringArray,
    pub env: CStringArray,
    pub cwd: CString,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// None of them may be below 3.
    pub stdio: [RawFd; 3],
    pub terminal: bool,
    /// The `tasks` files of the v1 cgroups to join.
    pub v1_tasks: Vec<RawFd>,
}

/// The step at which a child gave up.
#[derive(Clone, Copy)]
pub enum SpawnStep {
    SetUp,
    Folder,
    Find,
    Exec,
}

#[repr(C, align(16))]
struct Stack([u8; 16 << 10]);

struct Shared {
    plan: ExecPlan,
    report: RawFd,
}

/// A child that may still be using the agent's memory. Dropping it leaks that memory, which is safe.
pub struct Spawn {
    pub pid: i32,
    report: pipe::Receiver,
    memory: ManuallyDrop<(Rc<Shared>, Vec<MaybeUninit<Stack>>, SharedMemory)>,
}

impl Spawn {
    pub fn new(plan: ExecPlan, cgroup: Option<BorrowedFd>) -> io::Result<Self> {
        let (reader, writer) = nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC | nix::fcntl::OFlag::O_NONBLOCK)?;
        let report = pipe::Receiver::from_owned_fd_unchecked(reader)?;
        let shared = Rc::new(Shared { plan, report: writer.as_raw_fd() });
        let sharing = SharedMemory::new();
        let mut stack = Vec::<MaybeUninit<Stack>>::with_capacity(1);
        // SAFETY: every field is an integer, and zero means "not used".
        let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
        args.flags = CLONE_VM | CLONE_CLEAR_SIGHAND;
        args.exit_signal = libc::SIGCHLD.cast_unsigned().into();
        args.stack = stack.as_mut_ptr() as u64;
        args.stack_size = size_of::<Stack>() as u64;
        if let Some(cgroup) = cgroup {
            args.flags |= CLONE_INTO_CGROUP;
            args.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
        }
        // SAFETY: the stack is aligned. Only `finish` frees it and `shared`, after the child has left this memory.
        let result = unsafe { arch::clone3(&args, run, Rc::as_ptr(&shared)) };
        let pid = i32::try_from(result).unwrap_or(-libc::EINVAL);
        if pid < 0 {
            return Err(io::Error::from_raw_os_error(-pid));
        }
        Ok(Self { pid, report, memory: ManuallyDrop::new((shared, stack, sharing)) })
    }

    /// Waits until the child has exec'd or ended, and says why if it gave up.
    pub async fn finish(mut self) -> Result<(), (SpawnStep, io::Error)> {
        let mut report = Vec::new();
        self.report.read_to_end(&mut report).await.map_err(|error| (SpawnStep::SetUp, error))?;
        // In both exec and exit, the kernel lets go of a process's memory before it closes its descriptors.
        drop(ManuallyDrop::into_inner(self.memory));
        let [step, errno] = report[..] else { return Ok(()) };
        let step = [SpawnStep::Folder, SpawnStep::Find, SpawnStep::Exec].into_iter().find(|&known| known as u8 == step);
        Err((step.unwrap_or(SpawnStep::SetUp), io::Error::from_raw_os_error(errno.into())))
    }
}

fn descriptor(fd: RawFd) -> usize {
    fd.cast_unsigned() as usize
}

fn constant(value: i32) -> usize {
    (value as isize).cast_unsigned()
}

/// # Safety
/// As for [`syscall`].
unsafe fn call(step: SpawnStep, number: libc::c_long, arguments: [usize; 4]) -> Result<(), (SpawnStep, i32)> {
    // SAFETY: passed on to the caller.
    match unsafe { syscall(number, arguments) } {
        0.. => Ok(()),
        error => Err((step, i32::try_from(error.wrapping_neg()).unwrap_or(libc::EINVAL))),
    }
}

unsafe extern "C" fn run(shared: *const Shared) -> ! {
    // SAFETY: `Spawn` keeps it alive and unchanged.
    let shared = unsafe { &*shared };
    let mut report = descriptor(shared.report);
    let (step, errno) = match prepare(&shared.plan, &mut report) {
        Ok(()) => exec(&shared.plan),
        Err(failure) => failure,
    };
    let message = [step as u8, u8::try_from(errno).unwrap_or(u8::MAX)];
    // SAFETY: `message` has the length given.
    unsafe { syscall(libc::SYS_write, [report, message.as_ptr() as usize, message.len(), 0]) };
    loop {
        // SAFETY: takes no pointer. The child is a thread group of its own.
        unsafe { syscall(libc::SYS_exit_group, [127, 0, 0, 0]) };
    }
}

fn prepare(plan: &ExecPlan, report: &mut usize) -> Result<(), (SpawnStep, i32)> {
    use SpawnStep::SetUp;
    // As a `struct sigaction` this is the default action, and as a signal set it is empty.
    static ZEROES: [u64; 4] = [0; 4];
    let zeroes = ZEROES.as_ptr() as usize;
    let (uid, gid) = (plan.uid as usize, plan.gid as usize);
    // SAFETY: every pointer is into `plan` or `ZEROES`. The child has its own descriptors, folder and signal actions.
    unsafe {
        for &tasks in &plan.v1_tasks {
            call(SetUp, libc::SYS_write, [descriptor(tasks), c"0".as_ptr() as usize, 1, 0])?;
        }
        for (target, &source) in plan.stdio.iter().enumerate() {
            call(SetUp, libc::SYS_dup3, [descriptor(source), target, 0, 0])?;
        }
        if *report != REPORT_FD {
            call(SetUp, libc::SYS_dup3, [*report, REPORT_FD, constant(libc::O_CLOEXEC), 0])?;
            *report = REPORT_FD;
        }
        // Now, not at exec: a child that hangs must not hold other commands' pipes open.
        call(SetUp, libc::SYS_close_range, [REPORT_FD + 1, u32::MAX as usize, 0, 0])?;
        // Rust's runtime ignores SIGPIPE, and exec would pass that on.
        call(SetUp, libc::SYS_rt_sigaction, [constant(libc::SIGPIPE), zeroes, 0, 8])?;
        call(SetUp, libc::SYS_rt_sigprocmask, [constant(libc::SIG_SETMASK), zeroes, 0, 8])?;
        call(SetUp, libc::SYS_setsid, [0; 4])?;
        if plan.terminal {
            call(SetUp, libc::SYS_ioctl, [0, TIOCSCTTY, 0, 0])?;
        }
        call(SetUp, libc::SYS_setgroups, [plan.groups.len(), plan.groups.as_ptr() as usize, 0, 0])?;
        call(SetUp, libc::SYS_setresgid, [gid, gid, gid, 0])?;
        // This also marks the shared memory as not dumpable, so the user can't trace the child into the agent.
        call(SetUp, libc::SYS_setresuid, [uid, uid, uid, 0])?;
        call(SpawnStep::Folder, libc::SYS_chdir, [plan.cwd.as_ptr() as usize, 0, 0, 0])
    }
}

/// Returns only if no candidate runs. Looking first tells a missing program from a missing interpreter.
fn exec(plan: &ExecPlan) -> (SpawnStep, i32) {
    let (argv, env) = (plan.argv.pointers.as_ptr() as usize, plan.env.pointers.as_ptr() as usize);
    let mut failure = (SpawnStep::Find, libc::ENOENT);
    for candidate in &plan.candidates {
        let path = candidate.as_ptr() as usize;
        // SAFETY: `path` is a C string.
        match unsafe { call(SpawnStep::Find, libc::SYS_faccessat, [constant(libc::AT_FDCWD), path, 0, 0]) } {
            Err(_) if plan.searched => continue,
            Err(failure) => return failure,
            Ok(()) => {}
        }
        // SAFETY: `argv` and `env` are null-terminated arrays of C strings.
        if let Err(refusal) = unsafe { call(SpawnStep::Exec, libc::SYS_execve, [path, argv, env, 0]) } {
            failure = refusal;
            if !matches!(refusal.1, libc::EACCES | libc::ENOENT) {
                break;
            }
        }
    }
    failure
}
