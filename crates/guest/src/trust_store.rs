//! Makes programs trust the certificate with which the daemon adds secrets to their requests.
//!
//! It goes on the disk as a distribution's own tools would put it there: as an anchor, which outlives a rebuilding of
//! the bundle, and at the bundle's end. A mount would break those tools, which rename over the bundle. A template's
//! first snapshot has it already, so a restore only compares two strings, and no diff shows it.

use std::{
    cell::{Cell, RefCell},
    fs, io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;

use crate::{
    failure::log,
    sys::{self, Context},
};

/// Where Debian and Alpine look. It is made on any image, since Node is pointed at it.
const ANCHOR: &str = "/usr/local/share/ca-certificates/sandtree.crt";
/// Fedora's, SUSE's and Arch's.
const OTHER_ANCHORS: [&str; 3] = [
    "/etc/pki/ca-trust/source/anchors/sandtree.crt",
    "/etc/pki/trust/anchors/sandtree.crt",
    "/etc/ca-certificates/trust-source/anchors/sandtree.crt",
];
const BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// For programs that bring roots of their own: OpenSSL builds and httpx, requests, and pip.
const BUNDLE_VARIABLES: [&str; 3] = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT"];
/// In memory. It tells an agent that takes this one's place in a container what is installed already.
const INSTALLED: &str = "/dev/.sandtree/certificate";
const MAX_BUNDLE_BYTES: u64 = 8 << 20;

pub struct TrustStore {
    root: PathBuf,
    installed: RefCell<String>,
    bundle: Cell<Option<&'static str>>,
}

impl TrustStore {
    pub fn new(root: PathBuf) -> Self {
        let installed = read(&root.join(&INSTALLED[1..])).ok().and_then(|text| String::from_utf8(text).ok());
        Self { root, installed: RefCell::new(installed.unwrap_or_default()), bundle: Cell::default() }
    }

    /// Best effort: on a full disk the sandbox must still start, and its next restore tries again.
    pub fn set(&self, certificate: &str) {
        if certificate.is_empty() || *self.installed.borrow() == certificate {
            return;
        }
        match self.install(&format!("{}\n", certificate.trim_end())) {
            Ok(()) => {
                certificate.clone_into(&mut self.installed.borrow_mut());
                // Without it, the next agent only installs the certificate again.
                let _ = rewrite(&self.path(INSTALLED), b"", certificate.as_bytes());
            }
            Err(error) => log(format_args!("trust the daemon's certificate: {error}")),
        }
    }

    /// Defaults for commands. Where there is no bundle, naming our certificate alone would hide programs' own roots.
    pub fn environment(&self) -> Vec<(&'static str, &'static str)> {
        if self.installed.borrow().is_empty() {
            return Vec::new();
        }
        let bundle = self.bundle.get().or_else(|| BUNDLES.into_iter().find(|bundle| self.path(bundle).is_file()));
        self.bundle.set(bundle);
        let variables = bundle.into_iter().flat_map(|bundle| BUNDLE_VARIABLES.map(|name| (name, bundle)));
        variables.chain([("NODE_EXTRA_CA_CERTS", ANCHOR)]).collect()
    }

    fn path(&self, absolute: &str) -> PathBuf {
        self.root.join(absolute.trim_start_matches('/'))
    }

    fn install(&self, new: &str) -> io::Result<()> {
        let anchor = self.path(ANCHOR);
        anchor.parent().map_or(Ok(()), fs::create_dir_all).context(ANCHOR)?;
        let old = read(&anchor).unwrap_or_default();
        for bundle in BUNDLES.map(|bundle| self.path(bundle)).iter().filter(|bundle| bundle.is_file()) {
            let text = read(bundle).context(bundle.display())?;
            rewrite(bundle, &text, &replace_certificate(&text, &old, new.as_bytes()))?;
        }
        let others = OTHER_ANCHORS.map(|path| self.path(path));
        // Ours last, since it says what a second try must take out of the bundles.
        for path in others.iter().filter(|path| path.parent().is_some_and(Path::is_dir)).chain([&anchor]) {
            rewrite(path, &read(path).unwrap_or_default(), new.as_bytes())?;
        }
        Ok(())
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let text = sys::read_start(&sys::open_regular(path, OFlags::RDONLY)?, MAX_BUNDLE_BYTES + 1)?;
    if text.len() as u64 > MAX_BUNDLE_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(text) }
}

fn rewrite(path: &Path, before: &[u8], after: &[u8]) -> io::Result<()> {
    if before == after {
        return Ok(());
    }
    let file = sys::open_regular(path, OFlags::WRONLY | OFlags::CREATE).context(path.display())?;
    file.write_all_at(after, 0).and_then(|()| file.set_len(after.len() as u64)).context(path.display())
}

fn replace_certificate(bundle: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let find = |text: &[u8], part: &[u8]| text.windows(part.len()).rposition(|window| window == part);
    let mut bundle = bundle.to_vec();
    if !old.is_empty()
        && old != new
        && let Some(start) = find(&bundle, old)
    {
        bundle.drain(start..start + old.len());
    }
    if find(&bundle, new).is_none() {
        if bundle.last().is_some_and(|&last| last != b'\n') {
            bundle.push(b'\n');
        }
        bundle.extend_from_slice(new);
    }
    bundle
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(bundle: Option<&str>) -> (tempfile::TempDir, TrustStore) {
        let root = tempfile::tempdir().unwrap();
        let trust = TrustStore::new(root.path().into());
        if let Some(bundle) = bundle {
            fs::create_dir_all(trust.path("/etc/ssl/certs")).unwrap();
            fs::write(trust.path(BUNDLES[0]), bundle).unwrap();
            std::os::unix::fs::symlink("certs/ca-certificates.crt", trust.path("/etc/ssl/cert.pem")).unwrap();
        }
        (root, trust)
    }

    #[test]
    fn a_new_certificate_replaces_the_last_even_after_a_cold_boot() {
        let (root, trust) = image(Some("roots"));
        trust.set("first\n");
        trust.set("");
        assert_eq!(read(&trust.path(BUNDLES[0])).unwrap(), b"roots\nfirst\n");
        let trust = TrustStore::new(root.path().into());
        trust.set("second");
        assert_eq!(read(&trust.path(BUNDLES[0])).unwrap(), b"roots\nsecond\n");
        assert_eq!(read(&trust.path(ANCHOR)).unwrap(), b"second\n");
        assert!(trust.environment().contains(&("REQUESTS_CA_BUNDLE", BUNDLES[0])));
    }

    #[test]
    fn the_same_certificate_again_touches_no_file() {
        let (_root, trust) = image(Some("roots\n"));
        trust.set("ours\n");
        fs::remove_file(trust.path(ANCHOR)).unwrap();
        trust.set("ours\n");
        assert!(!trust.path(ANCHOR).exists());
    }

    #[test]
    fn an_image_with_no_bundle_keeps_its_programs_own_roots() {
        let (_root, trust) = image(None);
        assert_eq!(trust.environment(), []);
        trust.set("ours\n");
        assert_eq!(trust.environment(), [("NODE_EXTRA_CA_CERTS", ANCHOR)]);
        assert!(!trust.path(BUNDLES[0]).exists());
    }
}
