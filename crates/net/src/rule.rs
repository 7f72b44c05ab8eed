//! Host names, and the rules that match names, addresses and ports.

use std::{fmt, net::Ipv4Addr, ops::RangeInclusive, str::FromStr, sync::Arc};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::Invalid;

const NAME_BYTES: usize = 253;
const LABEL_BYTES: usize = 63;
const EVERY_PORT: RangeInclusive<u16> = 1..=u16::MAX;

/// A host name in lower case, with no dot at its end.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Domain(Arc<str>);

impl Domain {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=LABEL_BYTES).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Resolvers take "127.1" and "0x7f000001" for addresses.
        let ends_in_a_word = text.rsplit('.').next()?.starts_with(|first: char| first.is_ascii_alphabetic());
        (text.len() <= NAME_BYTES && text.split('.').all(is_label) && ends_in_a_word)
            .then(|| Self(text.to_ascii_lowercase().into()))
    }

    /// From a `Host` header or the authority of a URL.
    pub fn of_authority(text: &str) -> Option<Self> {
        let (name, port) = text.split_once(':').unwrap_or((text, ""));
        Self::parse(name).filter(|_| port.bytes().all(|byte| byte.is_ascii_digit()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn is_below(&self, parent: &Self) -> bool {
        self.0.strip_suffix(parent.as_str()).is_some_and(|start| start.ends_with('.'))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Host {
    Name(Domain),
    Address(Ipv4Addr),
}

/// What a guest asks to connect to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name.as_str()),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Hosts {
    Exactly(Domain),
    Below(Domain),
    Range(Ipv4Net),
}

/// Hosts and perhaps ports, such as `*.example.com:443` or `192.0.2.0/24:8000-8100`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    pub(crate) hosts: Hosts,
    pub(crate) ports: Option<RangeInclusive<u16>>,
}

impl Rule {
    pub(crate) fn has_host(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Exactly(wanted), Host::Name(name)) => name == wanted,
            (Hosts::Below(parent), Host::Name(name)) => name.is_below(parent),
            (Hosts::Range(range), Host::Address(address)) => range.contains(address),
            _ => false,
        }
    }

    pub(crate) fn has_port(&self, port: u16) -> bool {
        self.ports.as_ref().unwrap_or(&EVERY_PORT).contains(&port)
    }

    fn has_hosts(&self, hosts: &Hosts) -> bool {
        match (&self.hosts, hosts) {
            (_, Hosts::Exactly(name)) => self.has_host(&Host::Name(name.clone())),
            (Hosts::Below(parent), Hosts::Below(name)) => name == parent || name.is_below(parent),
            (Hosts::Range(range), Hosts::Range(part)) => range.contains(part),
            _ => false,
        }
    }

    /// What both allow. Two sets of hosts are either apart, or one holds the other.
    pub(crate) fn overlap(&self, other: &Self) -> Option<Self> {
        let (_, inner) =
            [(self, other), (other, self)].into_iter().find(|(outer, inner)| outer.has_hosts(&inner.hosts))?;
        let ports = match (&self.ports, &other.ports) {
            (Some(ours), Some(theirs)) => Some(*ours.start().max(theirs.start())..=*ours.end().min(theirs.end())),
            (ours, theirs) => ours.clone().or(theirs.clone()),
        };
        (!ports.as_ref().is_some_and(RangeInclusive::is_empty)).then(|| Self { hosts: inner.hosts.clone(), ports })
    }
}

fn parse_hosts(text: &str) -> Result<Hosts, &'static str> {
    if let Ok(range) = text.parse::<Ipv4Net>().or_else(|_| text.parse::<Ipv4Addr>().map(Ipv4Net::from)) {
        return (range == range.trunc())
            .then_some(Hosts::Range(range))
            .ok_or("the range must start at its first address");
    }
    let (name, kind): (_, fn(Domain) -> Hosts) = match text.strip_prefix("*.") {
        Some(parent) => (parent, Hosts::Below),
        None => (text, Hosts::Exactly),
    };
    Domain::parse(name).map(kind).ok_or(match name {
        "*" => "to allow every name, use the mode `open`",
        _ if name.contains('*') => "a wildcard is `*.` at the start",
        _ if !name.is_ascii() => "write an international name in its xn-- form",
        _ => "it is no name like example.com, address like 192.0.2.7 or range like 192.0.2.0/24",
    })
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|ports| !ports.is_empty() && !ports.contains(&0))
}

fn parse(text: &str) -> Result<Rule, &'static str> {
    if text.contains("://") {
        return Err("give the host alone, not a URL");
    }
    if text.matches(':').count() > 1 {
        return Err("it has more than one colon, and guests have no IPv6");
    }
    let (hosts, ports) = text.split_once(':').map_or((text, None), |(hosts, ports)| (hosts, Some(ports)));
    let ports = ports.map(|ports| parse_ports(ports).ok_or("ports are 1 to 65535, as :443 or :8000-8100"));
    Ok(Rule { hosts: parse_hosts(hosts)?, ports: ports.transpose()? })
}

impl FromStr for Rule {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        parse(text.trim()).map_err(|why| Invalid(format!("{text:?} is not a network rule: {why}")))
    }
}

impl TryFrom<String> for Rule {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Exactly(name) => f.write_str(name.as_str()),
            Hosts::Below(parent) => write!(f, "*.{}", parent.as_str()),
            Hosts::Range(range) if range.prefix_len() == 32 => range.addr().fmt(f),
            Hosts::Range(range) => range.fmt(f),
        }?;
        match &self.ports {
            Some(ports) if ports.start() == ports.end() => write!(f, ":{}", ports.start()),
            Some(ports) => write!(f, ":{}-{}", ports.start(), ports.end()),
            None => Ok(()),
        }
    }
}
