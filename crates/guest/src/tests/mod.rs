//! The whole agent, on Unix sockets and with no cgroups, driven as the daemon would. Needs root, to change users.

mod commands;
mod files;
mod folders;
mod limits;
mod link;
mod ports;

use std::{
    collections::HashMap,
    fs,
    io::{self, Read, Write},
    os::{
        fd::OwnedFd,
        unix::{
            fs::PermissionsExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::PathBuf,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use sandtree_proto::guest::v1::{
    self as wire, file_work::Kind, outcome::Kind as End, request::Body as Ask, response::Body as Answer, start::Work,
};
use tempfile::TempDir;

use crate::{
    failure::Reason,
    frame::{put_frame, take_frame},
    link::Transport,
};

const DEADLINE: Duration = Duration::from_secs(60);
const UID: u32 = 41000;
const TEAM: u32 = 41500;

struct Sockets(PathBuf);

impl Transport for Sockets {
    fn listen(&self) -> io::Result<OwnedFd> {
        let listener = UnixListener::bind(self.0.join("agent"))?;
        listener.set_nonblocking(true)?;
        Ok(listener.into())
    }

    fn accept(&self, listener: &OwnedFd) -> io::Result<Option<OwnedFd>> {
        let (socket, _) = UnixListener::from(listener.try_clone()?).accept()?;
        socket.set_nonblocking(true)?;
        Ok(Some(socket.into()))
    }

    fn notify_daemon(&self) -> io::Result<OwnedFd> {
        UnixStream::connect(self.0.join("bell")).map(Into::into)
    }
}

struct Guest {
    top: TempDir,
    /// Belongs to `user`.
    home: PathBuf,
    bell: UnixListener,
    socket: UnixStream,
    incoming: BytesMut,
    answers: HashMap<u64, Answer>,
    last_id: u64,
}

#[derive(Debug)]
struct Ended {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    end: End,
}

impl Guest {
    fn new() -> Self {
        let top = tempfile::tempdir().unwrap();
        let (path, home) = (top.path().to_owned(), top.path().join("home"));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(&home).unwrap();
        std::os::unix::fs::chown(&home, Some(UID), Some(UID)).expect("these tests need root");
        fs::write(path.join("passwd"), format!("junk\nuser:x:{UID}:{UID}::/home/user:/bin/bash\n")).unwrap();
        fs::write(path.join("group"), format!("user:x:{UID}:\nteam:x:{TEAM}:other,user\n")).unwrap();
        let bell = UnixListener::bind(path.join("bell")).unwrap();
        bell.set_nonblocking(true).unwrap();
        std::thread::spawn(move || crate::serve(path.clone(), None, Sockets(path)).unwrap());
        eventually(|| bell.accept().is_ok());
        let socket = dial(&top);
        Self { top, home, bell, socket, incoming: BytesMut::new(), answers: HashMap::new(), last_id: 0 }
    }

    fn redial(&mut self) -> wire::Welcome {
        self.socket = dial(&self.top);
        self.incoming.clear();
        self.hello(false)
    }

    fn hello(&mut self, frozen: bool) -> wire::Welcome {
        match self.call(Ask::Hello(wire::Hello { version: wire::VERSION, identity: None, frozen })) {
            Answer::Welcome(welcome) => welcome,
            other => panic!("{other:?}"),
        }
    }

    fn send(&mut self, body: Option<Ask>) -> u64 {
        self.last_id += 1;
        let mut frame = BytesMut::new();
        put_frame(&mut frame, &wire::Request { id: self.last_id, body });
        self.socket.write_all(&frame).unwrap();
        self.last_id
    }

    fn receive(&mut self, id: u64) -> Answer {
        let mut buffer = vec![0; 64 << 10];
        loop {
            if let Some(answer) = self.answers.remove(&id) {
                return answer;
            }
            if let Some(wire::Response { id, body }) = take_frame(&mut self.incoming).unwrap() {
                self.answers.insert(id, body.unwrap());
                continue;
            }
            match self.socket.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Ok(count @ 1..) => self.incoming.extend_from_slice(&buffer[..count]),
                other => panic!("no answer to request {id}: {other:?}"),
            }
        }
    }

    fn call(&mut self, ask: Ask) -> Answer {
        let id = self.send(Some(ask));
        self.receive(id)
    }

    fn start(&mut self, user: &str, work: Work) -> u64 {
        let task = self.last_id;
        let answer = self.call(start(task, user, work));
        assert!(matches!(answer, Answer::Started(_)), "{answer:?}");
        task
    }

    fn write(&mut self, task: u64, offset: usize, data: &[u8], close: bool) -> Answer {
        self.call(Ask::Write(wire::Write { task, offset: offset as u64, data: data.to_vec().into(), close }))
    }

    fn release(&mut self, task: u64) {
        assert_eq!(self.call(Ask::Release(wire::Release { task })), done());
    }

    fn poll(&mut self, task: u64, stdout: usize, stderr: usize) -> wire::Progress {
        match self.call(Ask::Poll(wire::Poll {
            task,
            stdout_offset: stdout as u64,
            stderr_offset: stderr as u64,
            restarts: 0,
        })) {
            Answer::Progress(progress) => progress,
            other => panic!("{other:?}"),
        }
    }

    /// Waits for `text` on standard output past `offset`, which it moves on.
    fn expect(&mut self, task: u64, offset: &mut usize, text: &str) -> String {
        let mut seen = String::new();
        eventually(|| {
            let progress = self.poll(task, *offset, 0);
            *offset += progress.stdout.len();
            seen += &String::from_utf8_lossy(&progress.stdout);
            assert!(seen.contains(text) || progress.outcome.is_none(), "no {text:?} in {seen:?}");
            seen.contains(text)
        });
        seen
    }

    fn finish_from(&mut self, task: u64, offset: usize) -> Ended {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        loop {
            let progress = self.poll(task, offset + stdout.len(), stderr.len());
            assert!(progress.stdout.len().max(progress.stderr.len()) <= 1 << 20);
            stdout.extend(progress.stdout);
            stderr.extend(progress.stderr);
            if let Some(outcome) = progress.outcome {
                return Ended { stdout, stderr, end: outcome.kind.unwrap() };
            }
        }
    }

    fn finish(&mut self, task: u64) -> Ended {
        self.finish_from(task, 0)
    }

    fn run(&mut self, user: &str, exec: wire::Exec) -> Ended {
        let task = self.start(user, Work::Exec(exec));
        self.finish(task)
    }

    /// Starts a file task as `user`, on a path that is absolute or in `home`.
    fn start_file(&mut self, path: &str, kind: Kind) -> u64 {
        let path = self.home.join(path).to_str().unwrap().into();
        self.start("user", Work::File(wire::FileWork { path, kind: Some(kind) }))
    }

    fn file(&mut self, path: &str, kind: Kind) -> Ended {
        let task = self.start_file(path, kind);
        self.finish(task)
    }

    fn upload(&mut self, path: &str, kind: Kind, data: &[u8]) -> Ended {
        let task = self.start_file(path, kind);
        let mut offset = 0;
        for chunk in data.chunks(1 << 20) {
            self.write(task, offset, chunk, false);
            offset += chunk.len();
        }
        self.write(task, offset, b"", true);
        self.finish(task)
    }

    /// Runs a script in `home`, which must succeed, and returns what it printed.
    fn script(&mut self, user: &str, script: &str) -> String {
        let ended = self.run(user, wire::Exec { cwd: self.home.to_str().unwrap().into(), ..shell(script) });
        assert_eq!((ended.exit().code, ended.exit().signal), (0, 0), "{}", String::from_utf8_lossy(&ended.stderr));
        String::from_utf8_lossy(&ended.stdout).into_owned()
    }
}

impl Ended {
    fn exit(&self) -> wire::Exit {
        let End::Exit(exit) = self.end else { panic!("{:?}", self.end) };
        exit
    }

    fn info(self) -> sandtree_proto::v1::FileInfo {
        let End::Info(info) = self.end else { panic!("{:?}", self.end) };
        info
    }

    fn done(self) -> Vec<u8> {
        assert_eq!(self.end, End::Done(wire::Done {}));
        self.stdout
    }

    fn reason(self) -> Reason {
        let End::Failure(failure) = self.end else { panic!("{:?}", self.end) };
        failure.reason()
    }
}

fn dial(top: &TempDir) -> UnixStream {
    let socket = UnixStream::connect(top.path().join("agent")).unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket
}

fn start(task: u64, user: &str, work: Work) -> Ask {
    Ask::Start(wire::Start { task, user: user.into(), work: Some(work) })
}

fn exec(argv: &[&str]) -> wire::Exec {
    wire::Exec { argv: argv.iter().map(|&word| word.into()).collect(), ..Default::default() }
}

fn shell(script: &str) -> wire::Exec {
    exec(&["sh", "-ec", script])
}

fn done() -> Answer {
    Answer::Done(wire::Done {})
}

fn reason(answer: Answer) -> Reason {
    let Answer::Failure(failure) = answer else { panic!("{answer:?}") };
    failure.reason()
}

fn noise(length: usize) -> Vec<u8> {
    (0..length).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()[0]).collect()
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < DEADLINE, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}
