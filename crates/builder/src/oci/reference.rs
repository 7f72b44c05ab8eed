//! An image's name, read as Docker reads it.

use std::str::FromStr;

use super::manifest::check_digest;
use crate::error;

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Debug, PartialEq)]
pub struct Reference {
    /// With its port, if it has one.
    pub host: String,
    pub repository: String,
    /// A digest, or else a tag.
    pub version: String,
}

/// Docker Hub has several names, and `docker login` keeps it under a URL.
pub fn host(text: &str) -> String {
    let text = text.split_once("://").map_or(text, |(_, rest)| rest);
    match &*text.split('/').next().unwrap_or(text).to_ascii_lowercase() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
        host => host.into(),
    }
}

impl FromStr for Reference {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let malformed = |why: &str| error::invalid(format!("{text:?} is no image's name: {why}"));
        let made_of = |word: &str, signs: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || "_[".contains(first))
                && word.chars().all(|it| it.is_ascii_alphanumeric() || signs.contains(it))
        };
        let plain = text.strip_prefix("docker://").unwrap_or(text);
        let (name, digest) = plain.split_once('@').map_or((plain, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let (registry, path) = match name.split_once('/') {
            Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => (host(first), rest),
            _ => (DOCKER_HUB.into(), name),
        };
        if !made_of(&registry, ".-:[]")
            || registry.parse::<ureq::http::uri::Authority>().is_err()
            || registry.ends_with(':')
        {
            return Err(malformed("it is [HOST[:PORT]/]NAME[:TAG][@DIGEST], oci:PATH or docker-archive:PATH"));
        }
        if name.len() > 255 || !path.split('/').all(|part| made_of(part, "._-")) || path != path.to_ascii_lowercase() {
            return Err(malformed("a name is up to 255 lower-case letters, digits and `._-/`"));
        }
        if tag.len() > 128 || !made_of(tag, "._-") {
            return Err(malformed("a tag is up to 128 letters, digits and `._-`"));
        }
        digest.map(check_digest).transpose().map_err(|_| malformed("a digest is sha256: and 64 hex digits"))?;
        let repository =
            if registry == DOCKER_HUB && !path.contains('/') { format!("library/{path}") } else { path.into() };
        Ok(Self { host: registry, repository, version: digest.unwrap_or(tag).into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_completed_as_docker_does_or_refused() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, expected) in [
            ("ubuntu", ["docker.io", "library/ubuntu", "latest"]),
            ("docker://index.docker.io/a/b:1.0-X", ["docker.io", "a/b", "1.0-X"]),
            ("localhost/a", ["localhost", "a", "latest"]),
            ("[::1]:5000/a/b/c", ["[::1]:5000", "a/b/c", "latest"]),
            (&format!("Example.test:5000/a:1@{digest}"), ["example.test:5000", "a", &digest]),
        ] {
            let Reference { host, repository, version } = text.parse().unwrap();
            assert_eq!([host, repository, version], expected);
        }
        let long = ["a".repeat(256), format!("a:{}", "t".repeat(129))];
        for text in
            ["", "Ubuntu", "a b", "a/../b", "a//b", "a:", "a@sha256:00", "a?b", "https://a.test/b", &long[0], &long[1]]
        {
            assert!(text.parse::<Reference>().is_err(), "{text:?}");
        }
    }
}
