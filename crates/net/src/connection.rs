//! Carries one admitted connection.

use std::{io, net::SocketAddrV4, sync::Arc, time::Duration};

use rustls::pki_types::ServerName;
use tokio::time::timeout;

use crate::{
    Action, Egress, Mode, Outcome,
    limits::PATIENCE,
    names,
    opening::{Opening, is_web},
    outside::Denial,
    relay::{self, Site},
    rule::{Domain, Host, Target},
    share::Permits,
    stream::{GuestStream, ServerStream, splice},
};

/// A guest that waits for the server to speak first will never name it.
const NAMING_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub enum Server {
    Connected(ServerStream),
    /// The guest learnt this address in another sandbox or from another daemon, and has yet to say what it stands for.
    Unnamed(SocketAddrV4),
}

#[derive(Debug)]
pub struct Admitted {
    pub egress: Arc<Egress>,
    pub server: Server,
    pub _place: Permits,
}

impl Admitted {
    pub async fn serve(self, mut guest: GuestStream) {
        let Self { egress, server, _place } = self;
        let (server, opening) = match server {
            Server::Connected(server) => (server, None),
            Server::Unnamed(to) => {
                let Some((name, opening)) = name_of(&mut guest, to).await else {
                    let denial = Denial::refused("the address is from an old lookup; look the name up again");
                    return egress.deny(Action::Connect, &to, &denial);
                };
                let Some(server) = egress.connect(Target { host: Host::Name(name), port: to.port() }).await else {
                    return;
                };
                (server, Some(opening))
            }
        };
        let target = server.target.clone();
        let ended = tokio::select! {
            biased;
            why = egress.forbids(&target) => Err(Denial::refused(format!("ended by a new policy: {why}"))),
            ended = carry(&egress, guest, server, opening) => ended,
        };
        if let Err(denial) = ended {
            egress.deny(Action::Connect, &target, &denial);
        }
    }
}

async fn name_of(guest: &mut GuestStream, to: SocketAddrV4) -> Option<(Domain, Opening)> {
    let opening = timeout(NAMING_LIMIT, Opening::read(guest, true)).await.ok()?.ok()??;
    let (Opening::Tls(Some(name)) | Opening::Http(Some(name))) = &opening else { return None };
    names::may_stand_for(*to.ip(), name).then(|| (name.clone(), opening.clone()))
}

async fn carry(
    egress: &Arc<Egress>,
    mut guest: GuestStream,
    server: ServerStream,
    opening: Option<Opening>,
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
    let opening = match opening {
        Some(opening) => opening,
        None => match first_words(&mut guest, &server, web).await? {
            Some(opening) => opening,
            None => return Ok(()),
        },
    };
    let site = Site { egress: egress.clone(), target, name, secure: false };
    match opening {
        Opening::Tls(Some(asked)) if asked != site.name => {
            return Err(Denial::refused(format!("its TLS hello asks for {}", asked.as_str())));
        }
        Opening::Tls(None) if web => return Err(Denial::refused("its TLS hello names no host")),
        Opening::Tls(_) if !secrets.is_empty() => {
            let names: Vec<_> = secrets.iter().map(|(name, _)| name.as_str()).collect();
            return Box::pin(intercept(Site { secure: true, ..site }, guest, server, &names.join(","))).await;
        }
        Opening::Http(_) => Box::pin(relay::carry(site, guest, server)).await,
        Opening::Unreadable => return Err(Denial::refused("its TLS hello can't be read")),
        Opening::Other if web => return Err(Denial::refused("only TLS and HTTP/1 may use this port by name")),
        Opening::Tls(_) | Opening::Other => splice(guest, server).await,
    }
    Ok(())
}

/// None if the connection is over. Either side may stay silent for as long as the other lets it.
async fn first_words(guest: &mut GuestStream, server: &ServerStream, web: bool) -> Result<Option<Opening>, Denial> {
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
        return Ok((!web).then_some(Opening::Other));
    }
    timeout(PATIENCE, Opening::read(guest, web)).await.map_err(|_| Denial::failed("its first message stalled"))?
}

/// The server is verified first, but the guest's TLS is ended either way, so that it can be told what went wrong.
async fn intercept(site: Site, guest: GuestStream, server: ServerStream, secrets: &str) -> Result<(), Denial> {
    let authority = &site.egress.outside.authority;
    let verify = async {
        let name = ServerName::try_from(site.name.as_str().to_owned()).map_err(io::Error::other)?;
        authority.connector().await?.connect(name, server).await
    };
    let server = timeout(PATIENCE, verify).await.map_err(io::Error::from).flatten();
    let accept = authority.acceptor(&site.name).map_err(Denial::failed)?.accept(guest);
    let guest = timeout(PATIENCE, accept).await.map_err(io::Error::from).flatten().map_err(|error| {
        Denial::failed(format!("the guest's TLS failed, perhaps for not trusting the proxy's certificate: {error}"))
    })?;
    match server {
        Ok(server) => {
            site.egress.record(Action::Intercept, &site.target, Outcome::Allowed(secrets));
            relay::carry(site, guest, server).await;
        }
        Err(error) => {
            let why = format!("the server could not be verified: {error}");
            site.egress.deny(Action::Intercept, &site.target, &Denial::failed(&why));
            relay::explain(guest, &why).await;
        }
    }
    Ok(())
}
