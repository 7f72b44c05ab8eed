//! The signed part of a preview URL, which is one DNS label: `PORT-SANDBOX-EXPIRY-SIGNATURE`.
//!
//! Where a token made the URL, the signature covers that token's id, and starts with the id's first digits. It can be
//! checked only while the daemon has the token, so nothing needs storing for each URL.

use std::{
    fs::{self},
    io::{self},
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use ring::hmac;
use sandtree_common::{Error, Reason, Result};
use sandtree_guest_client::ports::Port;
use sandtree_store::SandboxId;
use sha2::{Digest, Sha256};

use crate::auth::Credential;

const KEY_FILE: &str = "preview-key";
/// The file is this, then the key in hex.
const FORMAT: &str = "sandtree preview key 1\n";
const KEY_BYTES: usize = 32;
/// Of HMAC-SHA-256: as many as leave room for the rest in a label's 63 characters.
const SIGNATURE_BYTES: usize = 15;
/// How many of the signature's hex digits name its maker. That leaves 96 bits.
const MAKER_DIGITS: usize = 6;
const ID_PREFIX: &str = "sb-";

#[derive(Debug, Clone, PartialEq)]
pub struct Ticket {
    pub sandbox: SandboxId,
    pub port: Port,
    pub expires: SystemTime,
}

impl Ticket {
    /// What a label claims, and its signature.
    pub fn unverified(label: &str) -> Option<(Self, &str)> {
        let [port, sandbox, expires, signature] = label.splitn(5, '-').collect::<Vec<_>>().try_into().ok()?;
        let ticket = Self {
            sandbox: format!("{ID_PREFIX}{sandbox}").parse().ok()?,
            port: port.parse().ok()?,
            expires: UNIX_EPOCH.checked_add(Duration::from_secs(u64::from_str_radix(expires, 16).ok()?))?,
        };
        (signature.len() == 2 * SIGNATURE_BYTES).then_some((ticket, signature))
    }
}

pub struct Key(hmac::Key);

impl Key {
    pub fn new(bytes: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, bytes))
    }

    /// Makes the key if there is none. It blocks.
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let path = folder.join(KEY_FILE);
        let text = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let text = format!("{FORMAT}{}\n", hex::encode(rand::random::<[u8; KEY_BYTES]>()));
                sandtree_node::database::create_key_file(&path, text.as_bytes()).map(|()| text.into_bytes())
            }
            read => read,
        };
        let text = text.with_context(|| format!("could not open {}", path.display()))?;
        let key = text.strip_prefix(FORMAT.as_bytes()).and_then(|digits| hex::decode(digits.trim_ascii_end()).ok());
        let key = key.filter(|key| key.len() == KEY_BYTES).with_context(|| {
            format!("{} is damaged, or from a newer Sandtree; removing it only ends all preview URLs", path.display())
        })?;
        Ok(Self::new(&key))
    }

    /// It keeps the expiry's whole seconds.
    pub fn sign(&self, ticket: &Ticket, maker: Option<&Credential>) -> String {
        let expires = ticket.expires.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let sandbox = ticket.sandbox.as_str().strip_prefix(ID_PREFIX).unwrap_or_default();
        let claim = format!("{}-{sandbox}-{expires:x}", ticket.port);
        let id = maker.map_or("", |maker| &maker.id);
        let digits = hex::encode(hmac::sign(&self.0, [&claim, id].concat().as_bytes()));
        let signature: String = id.chars().take(MAKER_DIGITS).chain(digits.chars()).take(2 * SIGNATURE_BYTES).collect();
        format!("{claim}-{signature}")
    }

    /// Gives the ticket, which may have expired, and its maker. `find` gives credentials by the start of their ids.
    pub fn verify(
        &self,
        label: &str,
        find: impl FnOnce(&str) -> Vec<Credential>,
    ) -> Result<(Ticket, Option<Credential>)> {
        let verified = Ticket::unverified(label).and_then(|(ticket, signature)| {
            let mut find = find(signature.get(..MAKER_DIGITS)?).into_iter().map(Some).chain([None]);
            // Comparing hashes tells a caller nothing by its timing.
            let maker =
                find.find(|maker| Sha256::digest(self.sign(&ticket, maker.as_ref())) == Sha256::digest(label))?;
            Some((ticket, maker))
        });
        let message = "this is no preview URL of this daemon, or the token that made it has ended";
        verified.ok_or_else(|| Error::new(Reason::PermissionDenied, message))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn ticket() -> Ticket {
        let (sandbox, expires) = ("sb-0123456789abcdef".parse().unwrap(), UNIX_EPOCH + Duration::from_secs(1 << 33));
        Ticket { sandbox, port: Port::MAX, expires }
    }

    fn maker(id: &str) -> Credential {
        Credential { id: id.into(), ended: Default::default() }
    }

    fn verify(key: &Key, label: &str, ids: &[&str]) -> Option<Ticket> {
        key.verify(label, |_| ids.iter().copied().map(maker).collect()).ok().map(|(ticket, _)| ticket)
    }

    #[test]
    fn a_label_fits_in_a_host_name_and_no_character_of_it_can_change() {
        let (key, ids) = (Key::new(b"ours"), ["abcdef01"]);
        for label in [key.sign(&ticket(), None), key.sign(&ticket(), Some(&maker(ids[0])))] {
            assert_eq!((label.len(), verify(&key, &label, &ids)), (63, Some(ticket())));
            assert_eq!(verify(&Key::new(b"theirs"), &label, &ids), None);
            for (index, character) in label.char_indices() {
                let mut forged = label.clone();
                forged.replace_range(index..=index, if character == '1' { "2" } else { "1" });
                assert_eq!(verify(&key, &forged, &ids), None);
            }
        }
    }

    #[test]
    fn a_label_ends_with_its_maker_though_another_id_starts_alike() {
        let key = Key::new(b"ours");
        let label = key.sign(&ticket(), Some(&maker("abcdef01")));
        assert_eq!(verify(&key, &label, &["abcdef02", "abcdef01"]), Some(ticket()));
        assert_eq!(verify(&key, &label, &["abcdef02"]), None);
    }

    #[test]
    fn the_key_is_private_and_outlives_the_daemon() {
        let folder = tempfile::tempdir().unwrap();
        let label = Key::open(folder.path()).unwrap().sign(&ticket(), None);
        verify(&Key::open(folder.path()).unwrap(), &label, &[]).unwrap();
        let path = folder.path().join(KEY_FILE);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        fs::write(&path, FORMAT).unwrap();
        assert!(Key::open(folder.path()).err().unwrap().to_string().contains("damaged"));
    }

    #[test]
    fn a_key_and_a_url_of_format_1_still_work() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("preview-key"), format!("sandtree preview key 1\n{}\n", "07".repeat(32))).unwrap();
        let label = "65535-0123456789abcdef-200000000-64082bbf05df7d9cf013f91de24613";
        assert_eq!(verify(&Key::open(folder.path()).unwrap(), label, &[]), Some(ticket()));
    }
}
