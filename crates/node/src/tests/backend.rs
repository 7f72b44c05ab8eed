//! A backend whose instances are only tasks and sparse files, and which fails where a test tells it to.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use parking_lot::Mutex;
use prost::Message;
use sandtree_backend::{
    Backend, BootDisk, Capabilities, Capture, Committed, CrashCause, Describe, Dialer, Instance, InstanceId,
    InstanceRecord, InstanceSpec, InstanceUsage, RestoreOptions, Runtime, Size, Stream,
};
use sandtree_common::{Error, Reason, Result};
use sandtree_guest_client::{
    scripted,
    wire::{self, request::Body as Request, response::Body as Response},
};
use sandtree_store::{Draft, NewSnapshot, Pin};
use tokio::{io::AsyncRead, sync::Notify};
use tokio_util::{
    codec::{Framed, LengthDelimitedCodec},
    sync::CancellationToken,
};

/// A restore with this limit of processes waits for [`State::unhang`].
pub const HANGS: u32 = 13;

#[derive(Debug)]
pub struct MemoryBackend {
    capabilities: Capabilities,
    pub state: Arc<State>,
}

#[derive(Debug, Default)]
pub struct State {
    folder: PathBuf,
    /// The steps that fail next, once each.
    pub faults: Mutex<Vec<&'static str>>,
    /// Cancelling one's token is its crash.
    pub running: Mutex<HashMap<InstanceId, CancellationToken>>,
    pub hanging: AtomicU64,
    pub unhang: CancellationToken,
}

impl State {
    fn step(&self, name: &str) -> Result<()> {
        let mut faults = self.faults.lock();
        let Some(place) = faults.iter().position(|fault| *fault == name) else { return Ok(()) };
        Err(Error::internal(format!("{} failed", faults.remove(place))))
    }

    fn disk(&self, id: InstanceId) -> PathBuf {
        self.folder.join(id.to_string())
    }

    pub fn disks(&self) -> usize {
        fs::read_dir(&self.folder).unwrap().count()
    }
}

impl MemoryBackend {
    pub fn new(folder: PathBuf) -> Self {
        fs::create_dir(&folder).unwrap();
        let runtime = Runtime { backend: "memory".into(), details: Default::default() };
        let capabilities = Capabilities {
            runtime,
            version: "1".into(),
            programs: Vec::new(),
            fingerprint: "1".into(),
            features: Default::default(),
        };
        Self { capabilities, state: Arc::new(State { folder, ..Default::default() }) }
    }

    fn instance(&self, id: InstanceId, spec: &InstanceSpec) -> Box<dyn Instance> {
        let ended = self.state.running.lock().entry(id).or_default().clone();
        let record = InstanceRecord { id, uid: 1, runtime: self.capabilities.runtime.clone() };
        let agent = Arc::new(Agent { wants_connection: Notify::new() });
        agent.wants_connection.notify_one();
        Box::new(MemoryInstance { state: self.state.clone(), record, size: spec.size, agent, ended })
    }

    fn start(&self, spec: &InstanceSpec) -> Result<Box<dyn Instance>> {
        let id = InstanceId(rand::random());
        File::create(self.state.disk(id))?.set_len(spec.size.disk_bytes())?;
        Ok(self.instance(id, spec))
    }
}

#[async_trait]
impl Backend for MemoryBackend {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn runtime_for(&self, saved: &Runtime, _: bool) -> Result<Runtime> {
        Ok(saved.clone())
    }

    async fn boot(&self, spec: &InstanceSpec, _: BootDisk<'_>) -> Result<Box<dyn Instance>> {
        self.state.step("boot").and_then(|()| self.start(spec))
    }

    async fn restore(&self, spec: &InstanceSpec, _: &Pin, _: RestoreOptions) -> Result<Box<dyn Instance>> {
        if spec.limits.processes == HANGS {
            self.state.hanging.fetch_add(1, Ordering::SeqCst);
            self.state.unhang.cancelled().await;
        }
        self.state.step("restore").and_then(|()| self.start(spec))
    }

    fn prepare_shared(&self, _: &Pin) -> Result<()> {
        Ok(())
    }

    async fn adopt(&self, spec: &InstanceSpec, record: &InstanceRecord, _: Pin) -> Result<Option<Box<dyn Instance>>> {
        let is_there = self.state.running.lock().get(&record.id).is_some_and(|ended| !ended.is_cancelled());
        Ok(is_there.then(|| self.instance(record.id, spec)))
    }

    fn sweep(&self, running: &HashSet<InstanceId>, crashed: &HashSet<InstanceId>) {
        let gone: Vec<_> = self.state.running.lock().extract_if(|id, _| !running.contains(id)).collect();
        gone.into_iter().filter(|(id, _)| !crashed.contains(id)).for_each(|(id, _)| self.remove_disk(id));
    }

    fn detach(&self) {}

    fn usage(&self, _: InstanceId) -> InstanceUsage {
        InstanceUsage::default()
    }

    fn open_disk(&self, id: InstanceId) -> Result<File> {
        Ok(File::open(self.state.disk(id))?)
    }

    fn remove_disk(&self, id: InstanceId) {
        fs::remove_file(self.state.disk(id)).unwrap();
    }

    async fn add_spare(&self) -> Result<bool> {
        Ok(false)
    }

    async fn discard_spares(&self) {}
}

struct MemoryInstance {
    state: Arc<State>,
    record: InstanceRecord,
    size: Size,
    agent: Arc<Agent>,
    ended: CancellationToken,
}

#[async_trait]
impl Instance for MemoryInstance {
    fn record(&self) -> InstanceRecord {
        self.record.clone()
    }

    fn dialer(&self) -> Arc<dyn Dialer> {
        self.agent.clone()
    }

    fn console(&self) -> Result<Box<dyn AsyncRead + Unpin + Send>> {
        Ok(Box::new(tokio::io::empty()))
    }

    async fn limit(&mut self, _: &InstanceSpec) -> Result<()> {
        self.state.step("limit")
    }

    fn disconnect_network(&mut self) {}

    fn freeze(&self) -> Result<()> {
        self.state.step("freeze")
    }

    async fn flush_disk(&self) -> Result<()> {
        self.state.step("flush_disk")
    }

    async fn pause(&self) -> Result<()> {
        self.state.step("pause")
    }

    /// A MiB of its memory has always changed.
    async fn capture(&mut self, mut draft: Draft, _: sandtree_backend::CaptureOptions) -> Result<Box<dyn Capture>> {
        self.state.step("capture")?;
        draft.clone_disk(&File::open(self.state.disk(self.record.id))?)?;
        let memory = tempfile::tempfile()?;
        memory.set_len(self.size.memory_bytes())?;
        memory.write_all_at(&(0..1 << 17).flat_map(|_| rand::random::<[u8; 8]>()).collect::<Vec<_>>(), 0)?;
        Ok(Box::new(MemoryCapture { state: self.state.clone(), draft, memory }))
    }

    async fn resume(&self) -> Result<()> {
        self.agent.wants_connection.notify_one();
        self.state.step("resume")
    }

    async fn recover(&self) -> Result<bool> {
        self.state.step("recover").inspect_err(|_| self.ended.cancel()).map(|()| false)
    }

    fn open_second_disk(&self) -> Result<File> {
        Err(Error::internal("this backend has no second disks"))
    }

    async fn ended(&self) {
        self.ended.cancelled().await;
    }

    async fn diagnose(&self, _: &str) -> (CrashCause, Error) {
        (CrashCause::Guest, Error::new(Reason::SandboxFailed, "it crashed"))
    }

    async fn destroy(self: Box<Self>, keep_disk: bool) {
        if !keep_disk {
            fs::remove_file(self.state.disk(self.record.id)).unwrap();
        }
        self.state.running.lock().remove(&self.record.id);
    }
}

struct MemoryCapture {
    state: Arc<State>,
    draft: Draft,
    memory: File,
}

impl Capture for MemoryCapture {
    fn runtime(&self) -> Runtime {
        Runtime { backend: "memory".into(), details: Default::default() }
    }

    fn commit(self: Box<Self>, parent: Option<&Pin>, describe: Describe) -> Result<Committed> {
        self.state.step("commit")?;
        let artifacts = [("process-tree".into(), vec![1])].into();
        let mut new = NewSnapshot::new(
            parent,
            sandtree_store::Memory::Pages(&self.memory, self.memory.metadata()?.len()),
            &artifacts,
        );
        describe(&mut new);
        Ok(Committed { snapshot: self.draft.commit(new)?.1, verification: None })
    }
}

/// A guest agent whose file calls all succeed. Its command `print N` prints N MiB and ends, and `hold N` then stays.
struct Agent {
    wants_connection: Notify,
}

#[async_trait]
impl Dialer for Agent {
    async fn dial(&self) -> io::Result<Box<dyn Stream>> {
        let (ours, theirs) = tokio::io::duplex(1 << 20);
        tokio::spawn(async move {
            let (mut frames, mut tasks) = (Framed::new(theirs, LengthDelimitedCodec::new()), HashMap::new());
            while let Some(Ok(frame)) = frames.next().await {
                let wire::Request { id, body } = wire::Request::decode(frame).unwrap();
                if let Some(body) = answer(&mut tasks, body.unwrap()) {
                    let _ = frames.send(Bytes::from(wire::Response { id, body: Some(body) }.encode_to_vec())).await;
                }
            }
        });
        Ok(Box::new(ours))
    }

    async fn reconnect_requested(&self) {
        self.wants_connection.notified().await;
    }

    fn close_dropped(&self) {}
}

fn answer(commands: &mut HashMap<u64, Vec<String>>, request: Request) -> Option<Response> {
    use wire::outcome::Kind;
    if let Request::Start(wire::Start { task, work: Some(wire::start::Work::Exec(exec)), .. }) = &request {
        commands.insert(*task, exec.argv.clone());
    }
    let poll = match request {
        Request::Freeze(_) => return Some(Response::Frozen(Default::default())),
        Request::Poll(poll) => poll,
        other => return scripted::honest_answer(&other),
    };
    Some(Response::Progress(match commands.get(&poll.task).map(Vec::as_slice) {
        None => scripted::ending(Kind::Info(Default::default())),
        Some([_, mib, ..]) if poll.stdout_offset >> 20 < mib.parse().unwrap() => {
            wire::Progress { stdout: vec![b'x'; 1 << 20].into(), ..Default::default() }
        }
        Some([program, ..]) if program == "hold" => return None,
        Some(_) => scripted::ending(Kind::Exit(Default::default())),
    }))
}
