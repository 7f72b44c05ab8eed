//! The proxy on loopback, with a resolver of the tests' own. The namespace needs a VM's host: see `tests/e2e`.

mod bounds;
mod ceiling;
mod connection_log;
mod http;
mod parsing;
mod proxy;

use std::{
    collections::HashMap,
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
};

use parking_lot::Mutex;
use simple_dns::{CLASS, Name, Packet, Question, RCODE, TYPE, rdata::RData};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{
    Action, Authority, AuthorityKeys, Ceiling, ConcurrencyLimits, Connector, Egress, Mode, Outcome, Owner, Policy,
    Ranges, Secret, dns::Query, error::Denial, stream::GuestStream,
};

/// The settings open this address, so it plays a public one. The rest of loopback stays forbidden.
const PUBLIC: Ipv4Addr = Ipv4Addr::LOCALHOST;
const FORBIDDEN: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

#[derive(Debug, Default)]
struct TestOwner {
    limits: ConcurrencyLimits,
    ceiling: Ceiling,
    secrets: Mutex<HashMap<String, Arc<Secret>>>,
    audit: Mutex<Vec<String>>,
    lookups: Mutex<Vec<String>>,
}

impl Owner for Arc<TestOwner> {
    fn tenant_limits(&self) -> ConcurrencyLimits {
        self.limits.clone()
    }

    fn ceiling(&self) -> &Ceiling {
        &self.ceiling
    }

    fn secret(&self, name: &str) -> Option<Arc<Secret>> {
        self.secrets.lock().get(name).cloned()
    }

    fn record(&self, action: Action, target: &str, outcome: Outcome<'_>) {
        self.audit.lock().push(format!("{action:?} {target} {outcome:?}"));
    }
}

struct Sandbox {
    egress: Arc<Egress>,
    owner: Arc<TestOwner>,
    _folder: tempfile::TempDir,
}

fn allow(rules: &[&str]) -> Policy {
    Policy::new(Mode::AllowList, rules, Vec::new()).unwrap()
}

fn open() -> Policy {
    Policy::new(Mode::Open, &[""; 0], Vec::new()).unwrap()
}

fn authority() -> Authority {
    Authority::new(AuthorityKeys::generate().unwrap()).unwrap()
}

fn connector(allowed: &[Ipv4Addr]) -> Connector {
    let allow = allowed.iter().map(|&address| ipnet::Ipv4Net::from(address).into()).collect();
    Connector::new(Ranges { allow, deny: Vec::new() }, authority())
}

fn question(name: &str, kind: TYPE) -> Vec<u8> {
    let mut packet = Packet::new_query(7);
    packet.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
    packet.build_bytes_vec().unwrap()
}

impl Sandbox {
    fn new(policy: Policy) -> Self {
        Self::behind(connector(&[PUBLIC]), policy)
    }

    fn behind(connector: Connector, policy: Policy) -> Self {
        Self::of(TestOwner::default(), connector, policy)
    }

    fn of(owner: TestOwner, mut connector: Connector, policy: Policy) -> Self {
        let (owner, folder) = (Arc::new(owner), tempfile::tempdir().unwrap());
        let seen = owner.clone();
        connector.resolver = Arc::new(move |name| {
            seen.lookups.lock().push(name.into());
            Box::pin(std::future::ready(match name {
                "inner.test" => Ok(vec![FORBIDDEN.into()]),
                "both.test" => Ok(vec![FORBIDDEN.into(), PUBLIC.into()]),
                "missing.test" => Err(Denial::NoSuchName),
                "stalled.test" => Err(Denial::failed("no answer")),
                _ => Ok(vec![PUBLIC.into()]),
            }))
        });
        Self { egress: Egress::new(connector.into(), owner.clone(), folder.path(), policy), owner, _folder: folder }
    }

    async fn ask(&self, name: &str, kind: TYPE) -> Result<Ipv4Addr, RCODE> {
        let query = Query::parse(&question(name, kind)).unwrap();
        let answer = self.egress.answer(&query).await;
        let reply = query.reply(answer).unwrap();
        let reply = Packet::parse(&reply).unwrap();
        match reply.answers.first().map(|answer| &answer.rdata) {
            Some(RData::A(found)) => Ok(found.address.into()),
            _ => Err(reply.rcode()),
        }
    }

    /// As a guest would: by way of DNS, unless it is an address.
    async fn connect(&self, host: &str, port: u16) -> Option<TcpStream> {
        let address = match host.parse() {
            Ok(address) => address,
            Err(_) => self.ask(host, TYPE::A).await.ok()?,
        };
        let admitted = self.egress.admit(SocketAddrV4::new(address, port)).await?;
        let listener = TcpListener::bind((PUBLIC, 0)).await.unwrap();
        let guest = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        tokio::spawn(admitted.serve(GuestStream::new(listener.accept().await.unwrap().0).unwrap()));
        Some(guest)
    }

    async fn reaches(&self, host: &str, port: u16) -> bool {
        let Some(mut guest) = self.connect(host, port).await else { return false };
        echoes(&mut guest).await
    }

    #[track_caller]
    fn assert_audited(&self, words: &str) {
        let audit = self.owner.audit.lock();
        assert!(audit.iter().any(|entry| entry.contains(words)), "{words:?} is not in {audit:#?}");
    }
}

/// Gives its port.
async fn server<F: Future<Output = ()> + Send + 'static>(
    address: Ipv4Addr,
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> u16 {
    let listener = TcpListener::bind((address, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            tokio::spawn(serve(stream));
        }
    });
    port
}

async fn echo(mut stream: TcpStream) {
    let (mut from, mut to) = stream.split();
    let _ = tokio::io::copy(&mut from, &mut to).await;
}

async fn echoes(stream: &mut TcpStream) -> bool {
    let mut heard = [0; 5];
    stream.write_all(b"ping\n").await.is_ok() && stream.read_exact(&mut heard).await.is_ok() && heard == *b"ping\n"
}

/// The head of an HTTP message, or what came before the stream ended.
async fn head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n")
        && let Ok(byte) = stream.read_u8().await
    {
        head.push(byte);
    }
    String::from_utf8(head).unwrap()
}
