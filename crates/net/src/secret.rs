//! A header that the proxy sets for some hosts.

use std::fmt;

use http::{HeaderName, HeaderValue};

use crate::{
    Invalid, limits,
    rule::{Hosts, Rule, Target},
};

const DEFAULT_PORT: u16 = 443;
/// They say where a request goes and where it ends.
const RESERVED: [&str; 8] =
    ["host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "trailer", "expect"];

pub struct Secret {
    hosts: Vec<Rule>,
    pub(crate) header: HeaderName,
    pub(crate) value: HeaderValue,
}

impl Secret {
    /// No error holds the value, nor the header's name, into which a value may have slipped.
    pub fn new(hosts: &[impl AsRef<str>], header: &str, value: &str) -> Result<Self, Invalid> {
        if !(1..=limits::SECRET_HOSTS).contains(&hosts.len()) {
            return Err(Invalid(format!("a secret has 1 to {} hosts", limits::SECRET_HOSTS)));
        }
        let hosts = hosts.iter().map(|host| host.as_ref().parse()).collect::<Result<Vec<Rule>, _>>()?;
        if let Some(rule) = hosts.iter().find(|rule| matches!(rule.hosts, Hosts::Range(_))) {
            return Err(Invalid(format!("a secret's hosts are names, and {rule} is not one")));
        }
        let header = HeaderName::try_from(header).ok().filter(|_| header.len() <= limits::HEADER_NAME_BYTES);
        let header = header.ok_or_else(|| {
            let most = limits::HEADER_NAME_BYTES;
            Invalid(format!("a secret's header is a name of 1 to {most} bytes, such as authorization, with no colon"))
        })?;
        if RESERVED.contains(&header.as_str()) {
            return Err(Invalid(format!("a secret can't set the header {header}")));
        }
        if !(1..=limits::SECRET_BYTES).contains(&value.len()) {
            return Err(Invalid(format!("a secret's value has 1 to {} bytes", limits::SECRET_BYTES)));
        }
        let mut value = HeaderValue::try_from(value)
            .map_err(|_| Invalid("a secret's value can't hold a line break or another control character".into()))?;
        value.set_sensitive(true);
        Ok(Self { hosts, header, value })
    }

    pub fn hosts(&self) -> Vec<String> {
        self.hosts.iter().map(Rule::to_string).collect()
    }

    pub fn header(&self) -> &str {
        self.header.as_str()
    }

    pub(crate) fn is_for(&self, target: &Target) -> bool {
        let has_port =
            |rule: &Rule| rule.has_port(target.port) && (rule.ports.is_some() || target.port == DEFAULT_PORT);
        self.hosts.iter().any(|rule| rule.has_host(&target.host) && has_port(rule))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").field("hosts", &self.hosts).field("header", &self.header).finish_non_exhaustive()
    }
}
