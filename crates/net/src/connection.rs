//! Admits one connection, and forwards it.

use std::{io, net::SocketAddrV4, sync::Arc, time::Duration};

use rustls::pki_types::ServerName;
use tokio::time::timeout;

use crate::{
    Action, Egress, Mode, Outcome,
    concurrency::Permits,
    connector::Addresses,
    error::Denial,
    first_message::{FirstMessage, is_web},
    limits::SETUP_TIMEOUT,
    names,
    relay::{self, Origin},
    rule::{Domain, Host, Target},
    stream::{GuestStream, ServerStream, splice},
};

/// A guest that waits for the server to speak first will never name it.
const HOST_NAME_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
enum Server {
    Connected(ServerStream),
    /// The guest learnt this address in another sandbox or from another daemon, and has yet to say what it stands for.
    Unnamed(SocketAddrV4),
}

#[derive(Debug)]
pub struct Admitted {
    egress: Arc<Egress>,
    server: Server,
    _permits: Permits,
}

impl Egress {
    /// Checks a connection, and connects to its server. A refusal is in the audit log when this returns.
    pub(crate) async fn admit(self: &Arc<Self>, to: SocketAddrV4) -> Option<Admitted> {
        let target = self.host_at(to).map(|host| Target { host, port: to.port() });
        let permits = self.concurrency.connection().inspect_err(|denial| {
            self.deny(Action::Connect, &target.as_ref().map_or(to.to_string(), Target::to_string), denial);
        });
        let permits = permits.ok()?;
        let server = match target {
            Some(target) => Server::Connected(self.connect(target).await?),
            None => {
                let allowed = self.policy.borrow().check_unlisted_names(to.port());
                allowed.inspect_err(|why| self.deny(Action::Connect, &to, &Denial::refused(*why))).ok()?;
                Server::Unnamed(to)
            }
        };
        Some(Admitted { egress: self.clone(), server, _permits: permits })
    }

    async fn connect(self: &Arc<Self>, target: Target) -> Option<ServerStream> {
        let dial = async {
            let addresses = match &target.host {
                Host::Name(name) => self.look_up(name).await?.1,
                Host::Address(address) => Addresses::Resolved([(*address).into()].into()),
            };
            self.connector.dial(&target, &addresses).await
        };
        let dialled = tokio::select! {
            biased;
            why = self.until_forbidden(&target) => Err(Denial::refused(why)),
            dialled = dial => dialled,
        };
        let (socket, address) = dialled.inspect_err(|denial| self.deny(Action::Connect, &target, denial)).ok()?;
        self.record(Action::Connect, &target, Outcome::Allowed(&address));
        Some(ServerStream::new(socket, target, self.clone()))
    }
}

impl Admitted {
    pub async fn serve(self, mut guest: GuestStream) {
        let Self { egress, server, _permits } = self;
        let (server, first) = match server {
            Server::Connected(server) => (server, None),
            Server::Unnamed(to) => {
                let Some((name, first)) = read_host_name(&mut guest, to).await else {
                    let denial = Denial::refused("the address is from an old lookup; look the name up again");
                    return egress.deny(Action::Connect, &to, &denial);
                };
                let Some(server) = egress.connect(Target { host: Host::Name(name), port: to.port() }).await else {
                    return;
                };
                (server, Some(first))
            }
        };
        let target = server.target.clone();
        let ended = tokio::select! {
            biased;
            why = egress.until_forbidden(&target) => Err(Denial::refused(format!("ended by a new policy: {why}"))),
            ended = forward(&egress, guest, server, first) => ended,
        };
        if let Err(denial) = ended {
            egress.deny(Action::Connect, &target, &denial);
        }
    }
}

async fn read_host_name(guest: &mut GuestStream, to: SocketAddrV4) -> Option<(Domain, FirstMessage)> {
    let first = timeout(HOST_NAME_TIMEOUT, FirstMessage::read(guest, true)).await.ok()?.ok()??;
    let (FirstMessage::Tls(Some(name)) | FirstMessage::Http(Some(name))) = &first else { return None };
    names::is_address_of(*to.ip(), name).then(|| (name.clone(), first.clone()))
}

async fn forward(
    egress: &Arc<Egress>,
    mut guest: GuestStream,
    server: ServerStream,
    first: Option<FirstMessage>,
) -> Result<(), Denial> {
    let target = server.target.clone();
    let (web, secrets) = (is_web(target.port), egress.secrets(&target));
    let name = match &target.host {
        Host::Name(name) if !secrets.is_empty() || egress.policy.borrow().mode() != Mode::Open => name.clone(),
        _ => {
            splice(guest, server).await;
            return Ok(());
        }
    };
    let first = match first {
        Some(first) => first,
        None => match wait_for_first_message(&mut guest, &server, web).await? {
            Some(first) => first,
            None => return Ok(()),
        },
    };
    let origin = Origin { egress: egress.clone(), target, name, secure: false };
    match first {
        FirstMessage::Tls(Some(asked)) if asked != origin.name => {
            return Err(Denial::refused(format!("its TLS hello asks for {}", asked.as_str())));
        }
        FirstMessage::Tls(None) if web => return Err(Denial::refused("its TLS hello names no host")),
        FirstMessage::Tls(_) if !secrets.is_empty() => {
            let names: Vec<_> = secrets.iter().map(|(name, _)| name.as_str()).collect();
            return Box::pin(intercept(Origin { secure: true, ..origin }, guest, server, &names.join(","))).await;
        }
        FirstMessage::Http(_) => Box::pin(relay::forward(origin, guest, server)).await,
        FirstMessage::Unreadable => return Err(Denial::refused("its TLS hello can't be read")),
        FirstMessage::Other if web => return Err(Denial::refused("only TLS and HTTP/1 may use this port by name")),
        FirstMessage::Tls(_) | FirstMessage::Other => splice(guest, server).await,
    }
    Ok(())
}

/// None if the connection is over. Either side may stay silent for as long as the other lets it.
async fn wait_for_first_message(
    guest: &mut GuestStream,
    server: &ServerStream,
    web: bool,
) -> Result<Option<FirstMessage>, Denial> {
    let (mut guests, mut servers) = ([0], [0]);
    let guest_spoke = tokio::select! {
        biased;
        peeked = guest.socket.peek(&mut guests) => matches!(peeked, Ok(1..)),
        peeked = server.socket.peek(&mut servers) => match peeked {
            Ok(1..) if web => return Err(Denial::refused("only TLS and HTTP/1 may use this port by name")),
            _ => false,
        },
    };
    if !guest_spoke {
        return Ok((!web).then_some(FirstMessage::Other));
    }
    timeout(SETUP_TIMEOUT, FirstMessage::read(guest, web))
        .await
        .map_err(|_| Denial::failed("its first message stalled"))?
}

/// The server is verified first, but the guest's TLS is ended either way, so that it can be told what went wrong.
async fn intercept(origin: Origin, guest: GuestStream, server: ServerStream, secrets: &str) -> Result<(), Denial> {
    let authority = &origin.egress.connector.authority;
    let verify = async {
        let name = ServerName::try_from(origin.name.as_str().to_owned()).map_err(io::Error::other)?;
        authority.connector().await?.connect(name, server).await
    };
    let server = timeout(SETUP_TIMEOUT, verify).await.map_err(io::Error::from).flatten();
    let accept = authority.acceptor(&origin.name).map_err(Denial::failed)?.accept(guest);
    let guest = timeout(SETUP_TIMEOUT, accept).await.map_err(io::Error::from).flatten().map_err(|error| {
        Denial::failed(format!("the guest's TLS failed, perhaps for not trusting the proxy's certificate: {error}"))
    })?;
    match server {
        Ok(server) => {
            origin.egress.record(Action::Intercept, &origin.target, Outcome::Allowed(secrets));
            relay::forward(origin, guest, server).await;
        }
        Err(error) => {
            let why = format!("the server could not be verified: {error}");
            origin.egress.deny(Action::Intercept, &origin.target, &Denial::failed(&why));
            relay::reply_with_error(guest, &why).await;
        }
    }
    Ok(())
}
