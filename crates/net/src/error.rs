use std::{fmt, io};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("could not enter a network namespace for a sandbox")]
    Namespace(#[source] io::Error),
    #[error("could not make a tap device")]
    Tap(#[source] io::Error),
    #[error("could not link a container's network, which needs the kernel's veth")]
    Veth(#[source] io::Error),
    #[error("could not set up a sandbox's addresses and sockets")]
    Sockets(#[source] io::Error),
    #[error(
        "could not redirect a sandbox's packets, which needs the kernel's nft_tproxy, nft_queue and nfnetlink_queue"
    )]
    Routing(#[source] io::Error),
    #[error("could not make a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("could not set up TLS")]
    Tls(#[from] rustls::Error),
}

/// What is wrong with a rule, a policy, a secret or a setting.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub(crate) String);

/// Why there is no connection, or no answer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Denial {
    Refused(String),
    NoSuchName,
    Failed(String),
}

impl Denial {
    pub fn refused(why: impl Into<String>) -> Self {
        Self::Refused(why.into())
    }

    pub fn failed(why: impl fmt::Display) -> Self {
        Self::Failed(why.to_string())
    }
}
