//! One run of a command: its main process, and whatever that starts.

use std::{future::pending, os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use sandtree_proto::guest::v1::{Exec, Exit};
use tokio::sync::oneshot;

use super::{
    Commands,
    child::{Spawn, SpawnStep},
    plan::{plan, spawn_failure},
    reaper::{self, Reaped},
    stdio::{self, ChildEnds, Outputs, Stdio},
    terminal,
};
use crate::{
    cgroup::Cgroup,
    failure::{Result, log},
    task::Task,
    users::UserDatabase,
};

/// A process that is stuck in the kernel can outlast SIGKILL. Under emulation, a thousand take 20 s to die.
const KILL_DEADLINE: Duration = Duration::from_secs(120);

pub struct Run {
    tree: ProcessTree,
    stdio: Stdio,
    ended: oneshot::Receiver<Reaped>,
    /// A terminal's master fails while no slave is open, though the command may open `/dev/tty` again.
    slave: Option<ChildEnds>,
}

/// The run's processes. Outside a guest there is no cgroup, and only the process group can be reached.
struct ProcessTree {
    pid: i32,
    cgroup: Option<Cgroup>,
}

impl ProcessTree {
    fn kill(&self) {
        if let Some(cgroup) = &self.cgroup {
            let Err(error) = cgroup.kill() else { return };
            log(format_args!("kill the cgroup of process {}: {error}", self.pid));
        }
        signal_group(self.pid, libc::SIGKILL);
    }

    async fn emptied(&self) {
        if let Some(cgroup) = &self.cgroup {
            let _ = cgroup.emptied().await;
        }
    }

    /// Runs `work`, and kills the tree if the task is stopped meanwhile.
    async fn kill_on_stop<T>(&self, task: &Task, work: impl Future<Output = T>) -> T {
        let kill = async {
            task.stopped().await;
            self.kill();
            pending().await
        };
        tokio::select! {
            biased;
            never = kill => never,
            result = work => result,
        }
    }
}

impl Run {
    /// Returns once the program runs. The process exists before the first wait, so no freeze comes in between.
    pub async fn start(commands: &Commands, task: &Task, user: &str, exec: &Exec) -> Result<Self> {
        let set_up = |error| spawn_failure(exec, SpawnStep::SetUp, error);
        let user = UserDatabase::load(&commands.etc)?.user(user)?;
        let (stdio, ends) = Stdio::open(task, &user, &commands.null).map_err(set_up)?;
        let trust_store = commands.system.as_ref().map(|system| system.trust_store.environment()).unwrap_or_default();
        let mut plan = plan(exec, &user, &trust_store, ends.stdio)?;
        plan.v1_tasks.extend(commands.system.iter().flat_map(|system| system.workload.v1_tasks()));
        let cgroup = commands.system.as_ref().map(|system| system.workload.add()).transpose().map_err(set_up)?;
        let (spawn, ended) =
            reaper::spawn_watched(|| Spawn::new(plan, cgroup.as_ref().map(Cgroup::fd))).map_err(set_up)?;
        let slave = exec.terminal.is_some().then_some(ends);
        let tree = ProcessTree { pid: spawn.pid, cgroup };
        if let Err((step, error)) = tree.kill_on_stop(task, spawn.finish()).await {
            // The cgroup can't be removed before the child has left it.
            let _ = tree.kill_on_stop(task, ended).await;
            tree.emptied().await;
            return Err(spawn_failure(exec, step, error));
        }
        Ok(Self { tree, stdio, ended, slave })
    }

    pub fn pid(&self) -> u32 {
        self.tree.pid.cast_unsigned()
    }

    /// Serves the main process until it ends, and hands the task what it printed. A service leaves nothing behind.
    pub async fn supervise(&mut self, task: &Task, is_service: bool) -> Exit {
        let (tree, outputs, input) = (&self.tree, &self.stdio.outputs, self.stdio.input.take());
        let feed = async {
            // A service's next run can have the rest.
            if let Some(input) = input
                && stdio::feed(input, task, outputs.terminal().is_some()).await.is_err()
                && !is_service
            {
                task.update(|state| state.input.abandon());
            }
        };
        let serve = async {
            tokio::join!(control(tree.pid, outputs, task), feed, outputs.pump(task));
            pending().await
        };
        let ended = async {
            tokio::select! {
                biased;
                status = &mut self.ended => status.ok(),
                never = serve => never,
            }
        };
        let lost = Reaped { status: ExitStatus::from_raw(libc::SIGKILL), peak_memory_bytes: 0 };
        let Reaped { status, peak_memory_bytes } = tree.kill_on_stop(task, ended).await.unwrap_or(lost);
        let killed = task.read(|state| state.stopped);
        if killed || is_service {
            tree.kill();
            let _ = tokio::time::timeout(KILL_DEADLINE, tree.emptied()).await;
        }
        outputs.drain(task);
        self.slave = None;
        let usage = tree.cgroup.as_ref().map(|cgroup| cgroup.usage(!status.success() && !killed)).unwrap_or_default();
        Exit {
            code: status.code().unwrap_or(0),
            signal: status.signal().unwrap_or(0),
            oom_killed: usage.oom_killed,
            killed,
            cpu_micros: usage.cpu_micros,
            peak_memory_bytes: usage.peak_memory_bytes.unwrap_or(peak_memory_bytes),
        }
    }

    /// Waits for what the main process left in the background, and discards its output.
    pub async fn supervise_background(self, task: &Task) {
        // Lets the outcome go out before the cgroup is taken down.
        tokio::task::yield_now().await;
        self.tree.kill_on_stop(task, async { tokio::join!(self.stdio.outputs.discard(), self.tree.emptied()) }).await;
    }
}

/// Passes on signals and new terminal sizes.
async fn control(pid: i32, outputs: &Outputs, task: &Task) {
    let mut applied = None;
    loop {
        let (signals, size) = task
            .wait_for(|state| {
                let news = !state.signals.is_empty() || state.terminal != applied;
                news.then(|| (std::mem::take(&mut state.signals), state.terminal))
            })
            .await;
        if let (Some(master), Some(size)) = (outputs.terminal(), size.filter(|_| size != applied)) {
            // The kernel sends SIGWINCH only if the size differs.
            let _ = terminal::resize(master, size);
        }
        applied = size;
        for signal in signals {
            signal_group(outputs.terminal().and_then(terminal::foreground_group).unwrap_or(pid), signal);
        }
    }
}

fn signal_group(group: i32, signal: i32) {
    // SAFETY: takes no pointer. nix has no names for real-time signals.
    unsafe { libc::killpg(group, signal) };
}
