//! What a sandbox may reach, and the secrets that its requests carry.

use std::str::FromStr;

use crate::{
    Client, Error, Result,
    connection::{call, list},
    error::required,
    proto::{self, NetworkMode},
};

/// A network policy. The default is none. The daemon checks the rules.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Network(proto::NetworkPolicy);

impl Network {
    fn mode(mode: NetworkMode) -> Self {
        Self(proto::NetworkPolicy { mode: mode.into(), ..Default::default() })
    }

    pub fn none() -> Self {
        Self::mode(NetworkMode::None)
    }

    /// Every public address.
    pub fn open() -> Self {
        Self::mode(NetworkMode::Open)
    }

    /// Only what these rules name, such as `pypi.org`, `*.github.com:443` or `203.0.113.0/24:8000-8100`.
    pub fn allow(rules: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let allow = rules.into_iter().map(Into::into).collect();
        Self(proto::NetworkPolicy { allow, ..Self::mode(NetworkMode::AllowList).0 })
    }

    /// Adds one of the tenant's [secrets](Client::put_secret) to requests to its hosts. It allows no host itself.
    pub fn secret(mut self, name: impl Into<String>) -> Self {
        self.0.secrets.push(name.into());
        self
    }
}

/// `none`, `open`, or rules with commas between them.
impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is = |word: &str, mode: &str| word.eq_ignore_ascii_case(mode);
        match &text.split(',').map(str::trim).collect::<Vec<_>>()[..] {
            [word] if is(word, "none") => Ok(Self::none()),
            [word] if is(word, "open") => Ok(Self::open()),
            rules if rules.iter().all(|rule| !rule.is_empty() && !is(rule, "none") && !is(rule, "open")) => {
                Ok(Self::allow(rules.iter().copied()))
            }
            _ => Err(Error::Invalid("expected none, open, or a list such as pypi.org,*.github.com:443".into())),
        }
    }
}

impl From<Network> for proto::NetworkPolicy {
    fn from(network: Network) -> Self {
        network.0
    }
}

impl Client {
    /// Creates or replaces a secret. `value` is the whole header's, such as `Bearer abc123`. No call gives it back.
    pub async fn put_secret(&self, secret: proto::Secret, value: &str) -> Result<proto::Secret> {
        let request = proto::PutSecretRequest { secret: Some(secret), value: value.into() };
        required(call!(self.0, Idempotent, secrets.put_secret(request)).await?.secret)
    }

    pub async fn secrets(&self) -> Result<Vec<proto::Secret>> {
        let request = proto::ListSecretsRequest::default();
        list!(self.0, secrets.list_secrets(request).secrets)
    }

    /// Sandboxes whose policies name it go on without it.
    pub async fn delete_secret(&self, name: &str) -> Result<()> {
        let request = proto::DeleteSecretRequest { name: name.into() };
        self.0.delete(|raw| async move { raw.secrets().delete_secret(request).await }).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_is_one_mode_or_a_list_of_rules() {
        let parse = |text: &str| text.parse::<Network>().ok();
        assert_eq!((parse("none"), parse(" Open")), (Some(Network::none()), Some(Network::open())));
        assert_eq!(parse("a.test, *.b.test:443"), Some(Network::allow(["a.test", "*.b.test:443"])));
        for bad in ["", " ", ",", "a.test,", "a.test,,b.test", "open,a.test", "a.test,none"] {
            assert_eq!(parse(bad), None, "{bad:?}");
        }
    }
}
