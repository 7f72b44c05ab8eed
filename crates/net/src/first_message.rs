//! What a guest's first bytes say: its protocol, and the host that it asks for.

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;

use crate::{error::Denial, limits, rule::Domain, stream::GuestStream};

const TLS_HANDSHAKE: u8 = 22;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FirstMessage {
    Tls(Option<Domain>),
    Http(Option<Domain>),
    /// It starts as TLS, but the host can't be made out.
    Unreadable,
    Other,
}

/// On these ports one address serves many sites, so nothing but TLS and HTTP may pass by name.
pub fn is_web(port: u16) -> bool {
    matches!(port, 80 | 443)
}

impl FirstMessage {
    /// None if it takes more bytes to tell. Off the web, only what is surely TLS or HTTP is waited for.
    pub fn parse(bytes: &[u8], web: bool) -> Option<Self> {
        match bytes {
            [TLS_HANDSHAKE] if web => None,
            [TLS_HANDSHAKE, 3, ..] => Self::parse_tls(bytes),
            _ => Self::parse_http(bytes, web),
        }
    }

    fn parse_tls(mut bytes: &[u8]) -> Option<Self> {
        let mut acceptor = Acceptor::default();
        while !bytes.is_empty() {
            let Ok(1..) = acceptor.read_tls(&mut bytes) else { return Some(Self::Unreadable) };
            match acceptor.accept() {
                Ok(Some(accepted)) => {
                    let name = accepted.client_hello().server_name().map(Domain::parse);
                    return Some(if name == Some(None) { Self::Unreadable } else { Self::Tls(name.flatten()) });
                }
                Ok(None) => {}
                Err(_) => return Some(Self::Unreadable),
            }
        }
        None
    }

    fn parse_http(bytes: &[u8], web: bool) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(bytes) {
            Ok(httparse::Status::Complete(_)) => {
                let host = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"));
                Some(Self::Http(host.and_then(|host| Domain::of_authority(str::from_utf8(host.value).ok()?))))
            }
            Ok(httparse::Status::Partial) if web || request.version.is_some() => None,
            _ => Some(Self::Other),
        }
    }

    /// Leaves the bytes to be read again. None if the guest hangs up first.
    pub async fn read(guest: &mut GuestStream, web: bool) -> Result<Option<Self>, Denial> {
        let mut bytes = Vec::with_capacity(4096);
        for _ in 0..limits::HEAD_PIECES {
            let room = (limits::HEAD_BYTES - bytes.len()) as u64;
            if room == 0 {
                break;
            }
            let Ok(1..) = (&mut guest.socket).take(room).read_buf(&mut bytes).await else { return Ok(None) };
            if let Some(opening) = Self::parse(&bytes, web) {
                guest.unread = bytes.into();
                return Ok(Some(opening));
            }
        }
        Err(Denial::refused("its TLS hello or HTTP head is too long, or comes in too many pieces"))
    }
}
