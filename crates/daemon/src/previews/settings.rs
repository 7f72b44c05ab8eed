//! The `[daemon.previews]` table of the configuration file.

use anyhow::{Context, ensure};
use http::Uri;
use serde::{Deserialize, Serialize};

/// A preview's own label and its dot take the rest of a name's 253 bytes.
const MAX_DOMAIN_BYTES: usize = 189;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PreviewSettings {
    /// Each preview gets a host name directly under it.
    pub domain: Option<String>,
    /// Where browsers reach the daemon, if not at its own port on localhost.
    pub public_url: Option<String>,
    pub max_lifetime_seconds: u32,
}

impl Default for PreviewSettings {
    fn default() -> Self {
        Self { domain: None, public_url: None, max_lifetime_seconds: 7 * 24 * 3600 }
    }
}

impl PreviewSettings {
    pub fn check(&self) -> anyhow::Result<()> {
        let is_label = |label: &str| {
            (1..=63).contains(&label.len()) && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        if let Some(domain) = &self.domain {
            ensure!(
                domain.len() <= MAX_DOMAIN_BYTES && domain.split('.').all(is_label),
                "in [daemon.previews], `domain` must be a plain domain name of at most {MAX_DOMAIN_BYTES} bytes, \
                 such as \"previews.example\", and {domain:?} is not"
            );
        }
        ensure!(self.max_lifetime_seconds > 0, "in [daemon.previews], `max_lifetime_seconds` must be at least 1");
        self.public_url().map(drop)
    }

    pub(super) fn public_url(&self) -> anyhow::Result<Option<Uri>> {
        let Some(text) = &self.public_url else { return Ok(None) };
        let is_origin = |url: &Uri| {
            let (host, authority) = (url.host().unwrap_or_default(), url.authority().map_or("", |all| all.as_str()));
            matches!(url.scheme_str(), Some("http" | "https"))
                && !host.is_empty()
                && (authority == host || authority.starts_with(host) && url.port_u16().is_some())
                && !authority.contains('@')
                && url.path_and_query().is_none_or(|rest| rest == "/")
        };
        text.parse().ok().filter(is_origin).map(Some).with_context(|| {
            format!(
                "in [daemon.previews], `public_url` must be http or https, a host and perhaps a port, \
                 such as \"https://sandtree.example\", and {text:?} is not"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_is_only_a_name_and_a_public_url_only_an_origin() {
        let domain = |text: &str| PreviewSettings { domain: Some(text.into()), ..Default::default() }.check().is_ok();
        assert!(domain("previews.example") && domain(&format!("{}a", "a.".repeat(94))));
        assert!(
            !["", "*.example", "a.example:80", "https://a.example", &format!("{}aa", "a.".repeat(94))]
                .into_iter()
                .any(domain)
        );
        let url = |text: &str| PreviewSettings { public_url: Some(text.into()), ..Default::default() }.check().is_ok();
        assert!(["https://a.example", "http://[::1]:8080/"].into_iter().all(url));
        let wrong =
            ["a.example", "ftp://a.example", "https://a.example/x", "https://u@a.example", "http://a.example:99999"];
        assert!(!wrong.into_iter().any(url));
    }
}
