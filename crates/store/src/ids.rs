//! Ids, names and digests. Each is checked when it is made, so it is safe in a path, a host name or a log.

use std::fmt;
use std::str::FromStr;

use rand::Rng;
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ToSql, ValueRef};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest as _, Sha256};

use crate::{Error, Result, limits};

/// Lower-case letters and digits, without the four that are easily misread.
const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
/// 80 random bits.
const RANDOM_CHARS: usize = 16;
const DNS_LABEL_BYTES: usize = 63;

fn invalid(text: &str, rule: &str) -> Error {
    let shown: String = text.chars().take(80).collect();
    Error::Invalid(format!("{shown:?} is not {rule}"))
}

/// Stores and serialises a type as its text.
macro_rules! as_text {
    ($type:ident) => {
        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl ToSql for $type {
            fn to_sql(&self, to: Assign) -> rusqlite::Result<()> {
                self.to_string().to_sql(to)
            }
        }

        impl FromSql for $type {
            fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
                value.as_str()?.parse().map_err(|error| FromSqlError::Other(Box::new(error)))
            }
        }
    };
}

macro_rules! string_type {
    ($(#[$doc:meta])* $type:ident) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(String);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        as_text!($type);
    };
}

macro_rules! id_type {
    ($(#[$doc:meta])* $type:ident, $prefix:literal, $what:literal) => {
        string_type!($(#[$doc])* $type);

        impl $type {
            pub fn random() -> Self {
                let mut rng = rand::rng();
                let tail = (0..RANDOM_CHARS).map(|_| char::from(ALPHABET[rng.random_range(0..ALPHABET.len())]));
                Self($prefix.chars().chain(tail).collect())
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let plain = |tail: &str| tail.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit());
                match text.strip_prefix($prefix) {
                    Some(tail) if !tail.is_empty() && text.len() <= DNS_LABEL_BYTES && plain(tail) => {
                        Ok(Self(text.into()))
                    }
                    _ => Err(invalid(text, concat!($what, ": `", $prefix, "` and up to 60 small letters and digits"))),
                }
            }
        }
    };
}

id_type!(
    /// A DNS label that starts with `sb-`.
    SandboxId, "sb-", "a sandbox id"
);
id_type!(
    /// A DNS label that starts with `sn-`.
    SnapshotId, "sn-", "a snapshot id"
);
string_type!(
    /// The name of a snapshot or a template. It may hold `/` and `..`, so it is no file name.
    Name
);

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let valid = text.len() <= limits::NAME_BYTES
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-/".contains(&b))
            && !text.starts_with("sb-")
            && !text.starts_with("sn-");
        if !valid {
            let rule = "a name: up to 128 letters, digits and `._-/`, starting with a letter or digit, \
                        but not with `sb-` or `sn-`";
            return Err(invalid(text, rule));
        }
        Ok(Self(text.into()))
    }
}

string_type!(
    /// Who owns a sandbox, a snapshot or a template: a DNS label. The default is the operator's own.
    Tenant
);

impl Default for Tenant {
    fn default() -> Self {
        Self("default".into())
    }
}

impl FromStr for Tenant {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let valid = (1..=DNS_LABEL_BYTES).contains(&text.len())
            && text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
            && !text.starts_with('-')
            && !text.ends_with('-');
        if !valid {
            return Err(invalid(text, "a tenant: up to 63 small letters, digits and `-`, with no `-` at either end"));
        }
        Ok(Self(text.into()))
    }
}

/// A snapshot's id or its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SnapshotRef {
    Id(SnapshotId),
    Name(Name),
}

impl FromStr for SnapshotRef {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.starts_with("sn-") { text.parse().map(Self::Id) } else { text.parse().map(Self::Name) }
    }
}

impl fmt::Display for SnapshotRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

impl From<SnapshotId> for SnapshotRef {
    fn from(id: SnapshotId) -> Self {
        Self::Id(id)
    }
}

/// The SHA-256 of a blob, written `sha256:` and 64 small hex digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub(crate) [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut bytes = [0; 32];
        text.strip_prefix("sha256:")
            .filter(|digits| !digits.bytes().any(|b| b.is_ascii_uppercase()))
            .and_then(|digits| hex::decode_to_slice(digits, &mut bytes).ok())
            .ok_or_else(|| invalid(text, "a digest: `sha256:` and 64 small hex digits"))?;
        Ok(Self(bytes))
    }
}

as_text!(Digest);
