//! The signed part of a preview URL, which is one DNS label: `PORT-SANDBOX-EXPIRY-SIGNATURE`.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use ring::hmac;
use sandtree_store::SandboxId;
use sha2::{Digest, Sha256};

use crate::{
    error::{Error, Reason, Result},
    ports::Port,
};

const KEY_FILE: &str = "preview-key";
/// The file is this, then the key in hex.
const FORMAT: &str = "sandtree preview key 1\n";
const KEY_BYTES: usize = 32;
/// Of HMAC-SHA-256: as many as leave room for the rest in a label's 63 characters.
const SIGNATURE_BYTES: usize = 15;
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
            Err(error) if error.kind() == io::ErrorKind::NotFound => create(folder),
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
    pub fn sign(&self, ticket: &Ticket) -> String {
        let expires = ticket.expires.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let sandbox = ticket.sandbox.as_str().strip_prefix(ID_PREFIX).unwrap_or_default();
        let claim = format!("{}-{sandbox}-{expires:x}", ticket.port);
        format!("{claim}-{}", hex::encode(&hmac::sign(&self.0, claim.as_bytes()).as_ref()[..SIGNATURE_BYTES]))
    }

    /// The ticket may have expired.
    pub fn verify(&self, label: &str) -> Result<Ticket> {
        // Comparing hashes tells a caller nothing by its timing.
        let is_ours = |ticket: &Ticket| Sha256::digest(self.sign(ticket)) == Sha256::digest(label);
        let ticket = Ticket::unverified(label).map(|(ticket, _)| ticket).filter(is_ours);
        ticket.ok_or_else(|| Error::new(Reason::PermissionDenied, "this is no preview URL of this daemon"))
    }
}

fn create(folder: &Path) -> io::Result<Vec<u8>> {
    let text = format!("{FORMAT}{}\n", hex::encode(rand::random::<[u8; KEY_BYTES]>()));
    let draft = folder.join(KEY_FILE).with_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, folder.join(KEY_FILE))?;
    File::open(folder)?.sync_all()?;
    Ok(text.into_bytes())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn ticket() -> Ticket {
        let (sandbox, expires) = ("sb-0123456789abcdef".parse().unwrap(), UNIX_EPOCH + Duration::from_secs(1 << 33));
        Ticket { sandbox, port: Port::MAX, expires }
    }

    #[test]
    fn a_label_fits_in_a_host_name_and_no_character_of_it_can_change() {
        let key = Key::new(b"ours");
        let label = key.sign(&ticket());
        assert_eq!((label.len(), key.verify(&label).unwrap()), (63, ticket()));
        Key::new(b"theirs").verify(&label).unwrap_err();
        for (index, character) in label.char_indices() {
            let mut forged = label.clone();
            forged.replace_range(index..=index, if character == '1' { "2" } else { "1" });
            key.verify(&forged).unwrap_err();
        }
    }

    #[test]
    fn the_key_is_private_and_outlives_the_daemon() {
        let folder = tempfile::tempdir().unwrap();
        let label = Key::open(folder.path()).unwrap().sign(&ticket());
        Key::open(folder.path()).unwrap().verify(&label).unwrap();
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
        assert_eq!(Key::open(folder.path()).unwrap().verify(label).unwrap(), ticket());
    }
}
