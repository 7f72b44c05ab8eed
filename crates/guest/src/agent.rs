//! What each request does. The effect comes at once, in order of arrival; only responses wait.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    panic::AssertUnwindSafe,
    path::PathBuf,
    rc::Rc,
    sync::{Arc, Weak},
};

use futures::{FutureExt, future::LocalBoxFuture};
use sandtree_proto::guest::v1::{
    self as wire, Done, Started, TaskState, VERSION, Welcome, Written, outcome, request, response::Body, start::Work,
};

use crate::{
    command::{self, Commands},
    failure::{Reason, Result, failure, invalid},
    files::Files,
    ports::Ports,
    system::GuestSystem,
    task::{STDERR, STDOUT, Task},
};

const MAX_TASKS: usize = 4096;
const REMEMBERED_SIGNALS: usize = 64;

pub type PendingResponse = LocalBoxFuture<'static, Result<Body>>;

pub struct GuestAgent {
    system: Option<Rc<GuestSystem>>,
    commands: Rc<Commands>,
    files: Rc<Files>,
    ports: Rc<Ports>,
    tasks: RefCell<BTreeMap<u64, Arc<Task>>>,
    /// Released tasks, for as long as they have processes that a Kill could be meant for.
    released: RefCell<BTreeMap<u64, Weak<Task>>>,
    /// Set from an answer that the guest is idle until the next connection. No request may be taken meanwhile.
    pub is_idle: Cell<bool>,
}

impl GuestAgent {
    /// `etc` holds `passwd` and `group`. Without a `system`, the agent runs as an ordinary process: it leaves
    /// the host name, clock and cgroups alone.
    pub fn new(etc: PathBuf, system: Option<GuestSystem>) -> std::io::Result<Self> {
        let system = system.map(Rc::new);
        let commands = Rc::new(Commands::new(etc.clone(), system.clone())?);
        let files = Rc::new(Files::new(etc, system.as_ref().map(|system| system.overlay.clone())));
        let ports = Rc::new(Ports::new());
        let (tasks, released, is_idle) = Default::default();
        Ok(Self { system, commands, files, ports, tasks, released, is_idle })
    }

    pub fn handle(self: &Rc<Self>, request: Option<request::Body>) -> PendingResponse {
        std::panic::catch_unwind(AssertUnwindSafe(|| self.apply(request)))
            .unwrap_or_else(|_| Err(panicked()))
            .unwrap_or_else(|failure| std::future::ready(Err(failure)).boxed_local())
    }

    fn apply(self: &Rc<Self>, request: Option<request::Body>) -> Result<PendingResponse> {
        match request.ok_or_else(|| invalid("this sandbox's agent is too old to know the request"))? {
            request::Body::Hello(hello) => self.hello(&hello),
            request::Body::Freeze(freeze) => self.freeze(freeze),
            request::Body::Sync(_) => self.sync(),
            request::Body::Start(start) => self.start(start),
            request::Body::Poll(poll) => self.poll(poll),
            request::Body::Write(write) => self.write(&write),
            request::Body::Signal(signal) => self.signal(&signal),
            request::Body::Kill(kill) => {
                let released = self.released.borrow().get(&kill.task).and_then(Weak::upgrade);
                self.task(kill.task).or_else(|unknown| released.ok_or(unknown))?.update(|state| state.stopped = true);
                done()
            }
            request::Body::Resize(resize) => self.resize(&resize),
            request::Body::Release(release) => {
                self.ports.release(release.task);
                if let Some(task) = self.tasks.borrow_mut().remove(&release.task) {
                    task.update(|state| {
                        state.stopped |= state.outcome.is_none();
                        // What the command left in the background keeps the task, but needs no output.
                        state.outputs.iter_mut().for_each(|output| output.acknowledge(output.len()));
                    });
                    let mut released = self.released.borrow_mut();
                    released.insert(release.task, Arc::downgrade(&task));
                    drop(task);
                    released.retain(|_, task| task.strong_count() > 0);
                }
                done()
            }
        }
    }

    fn task(&self, id: u64) -> Result<Arc<Task>> {
        let task = self.tasks.borrow().get(&id).cloned();
        task.ok_or_else(|| failure(Reason::CommandNotFound, format!("the sandbox has no task {id}")))
    }

    fn hello(&self, hello: &wire::Hello) -> Result<PendingResponse> {
        if let Some(system) = &self.system {
            if let Some(identity) = &hello.identity {
                system.set_identity(identity)?;
            }
            system.workload.set_frozen(hello.frozen)?;
        }
        self.commands.set_frozen(hello.frozen);
        let describe = |(&id, task): (&u64, &Arc<Task>)| {
            task.read(|state| TaskState {
                task: id,
                stdout_offset: state.outputs[STDOUT].start(),
                stderr_offset: state.outputs[STDERR].start(),
                input_offset: state.input.received(),
            })
        };
        ready(Body::Welcome(Welcome { version: VERSION, tasks: self.tasks.borrow().iter().map(describe).collect() }))
    }

    fn freeze(self: &Rc<Self>, freeze: wire::Freeze) -> Result<PendingResponse> {
        self.commands.set_frozen(true);
        let Some(system) = self.system.clone() else { return ready(Body::Frozen(wire::Frozen::default())) };

        let agent = self.clone();
        Ok(async move {
            // A later Hello may have come first.
            if agent.commands.finish_starting().await {
                system.workload.set_frozen(true)?;
            }
            let frozen = system.finish_freeze(freeze.working_folders).await?;
            agent.is_idle.set(agent.tasks.borrow().is_empty() && system.has_only_files());
            Ok(Body::Frozen(wire::Frozen { idle: agent.is_idle.get(), ..frozen }))
        }
        .boxed_local())
    }

    fn sync(&self) -> Result<PendingResponse> {
        let Some(system) = self.system.clone() else { return done() };
        Ok(async move { system.sync().await }.map(|()| Ok(Body::Done(Done {}))).boxed_local())
    }

    fn start(&self, start: wire::Start) -> Result<PendingResponse> {
        let task = match self.task(start.task) {
            Ok(task) => task,
            Err(_) => self.create(start)?,
        };
        Ok(async move { task.wait_for(|state| state.started.clone()).await.map(|pid| Body::Started(Started { pid })) }
            .boxed_local())
    }

    fn create(&self, start: wire::Start) -> Result<Arc<Task>> {
        if self.tasks.borrow().len() >= MAX_TASKS {
            return Err(failure(Reason::LimitReached, format!("the sandbox already has {MAX_TASKS} tasks")));
        }
        let task = Arc::new(Task::default());
        let work = match start.work.ok_or_else(|| invalid("this sandbox's agent is too old to know the work"))? {
            Work::Exec(exec) => self.commands.start(&task, start.user, exec)?.boxed_local(),
            Work::File(work) => self.files.start(&task, start.user, work).boxed_local(),
            Work::Connect(connect) => self.ports.connect(&task, connect.port)?.boxed_local(),
            Work::Listen(listen) => self.ports.listen(start.task, &task, listen.port).map(|()| async {})?.boxed_local(),
            Work::Accept(accept) => self.ports.accept(&task, accept.listener)?.boxed_local(),
            Work::ListPorts(_) => self.ports.list(&task).boxed_local(),
        };
        self.tasks.borrow_mut().insert(start.task, task.clone());
        let watched = task.clone();
        tokio::task::spawn_local(async move {
            if AssertUnwindSafe(work).catch_unwind().await.is_err() {
                watched.finish(outcome::Kind::Failure(panicked()));
            }
        });
        Ok(task)
    }

    fn poll(&self, poll: wire::Poll) -> Result<PendingResponse> {
        let task = self.task(poll.task)?;
        task.update(|state| state.acknowledge(&poll))?;
        Ok(async move { task.wait_for(|state| state.progress(&poll)).await.map(Body::Progress) }.boxed_local())
    }

    fn write(&self, write: &wire::Write) -> Result<PendingResponse> {
        let task = self.task(write.task)?;
        let end = task.update(|state| state.input.write(write.offset, &write.data, write.close))?;
        Ok(async move {
            let next_offset = task.wait_for(|state| state.input.answer(end)).await?;
            Ok(Body::Written(Written { next_offset }))
        }
        .boxed_local())
    }

    fn signal(&self, signal: &wire::Signal) -> Result<PendingResponse> {
        if !(1..=64).contains(&signal.signal) {
            return Err(invalid(format!("signal {} is not between 1 and 64", signal.signal)));
        }
        self.task(signal.task)?.update(|state| {
            if state.outcome.is_some() || state.nonces.contains(&signal.nonce) {
                return done();
            }
            if state.signals.len() == REMEMBERED_SIGNALS {
                return Err(failure(Reason::LimitReached, format!("{REMEMBERED_SIGNALS} signals are still waiting")));
            }
            if state.nonces.len() == REMEMBERED_SIGNALS {
                state.nonces.pop_front();
            }
            state.nonces.push_back(signal.nonce);
            state.signals.push(signal.signal);
            done()
        })
    }

    fn resize(&self, resize: &wire::Resize) -> Result<PendingResponse> {
        let size = command::terminal_size(&resize.size.ok_or_else(|| invalid("a resize needs a size"))?)?;
        self.task(resize.task)?.update(|state| {
            *state.terminal.as_mut().ok_or_else(|| invalid("the command has no terminal"))? = size;
            done()
        })
    }
}

fn ready(body: Body) -> Result<PendingResponse> {
    Ok(std::future::ready(Ok(body)).boxed_local())
}

fn done() -> Result<PendingResponse> {
    ready(Body::Done(Done {}))
}

fn panicked() -> wire::Failure {
    failure(Reason::Internal, "the sandbox's agent panicked; its console says where")
}
