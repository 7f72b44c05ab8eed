//! An issuer's public keys, from a JWKS or from PEM.

use anyhow::{Context, Result, ensure};
use jsonwebtoken::{
    Algorithm::{self, *},
    DecodingKey, Header,
    jwk::{AlgorithmParameters, EllipticCurve, Jwk, PublicKeyUse},
};
use rustls::pki_types::{SubjectPublicKeyInfoDer, alg_id, pem::PemObject};
use serde::Deserialize;

/// A JWT that names no key is tried against each.
pub const MAX_JWT_KEYS: usize = 32;
const RSA: &[Algorithm] = &[RS256, RS384, RS512, PS256, PS384, PS512];

pub struct Key {
    id: Option<String>,
    /// The key decides these, and never the JWT: none of them takes a shared secret.
    algorithms: Vec<Algorithm>,
    pub decoding: DecodingKey,
}

impl Key {
    pub fn may_have_signed(&self, header: &Header) -> bool {
        self.algorithms.contains(&header.alg) && (self.id.is_none() || header.kid.is_none() || self.id == header.kid)
    }
}

/// Keys of other kinds and for other uses are left out.
pub fn parse(text: &str) -> Result<Vec<Key>> {
    #[derive(Deserialize)]
    struct Set {
        keys: Vec<serde_json::Value>,
    }
    let keys: Vec<_> = if text.trim_start().starts_with('{') {
        let set: Set = serde_json::from_str(text).context("it is not a JWKS")?;
        set.keys.into_iter().filter_map(|key| from_jwk(&serde_json::from_value(key).ok()?)).collect()
    } else {
        SubjectPublicKeyInfoDer::pem_slice_iter(text.as_bytes()).flatten().filter_map(|der| from_der(&der)).collect()
    };
    ensure!(!keys.is_empty(), "it has no RSA, P-256, P-384 or Ed25519 key, in a JWKS or as `PUBLIC KEY` in PEM");
    ensure!(keys.len() <= MAX_JWT_KEYS, "it has {} keys, and the most is {MAX_JWT_KEYS}", keys.len());
    Ok(keys)
}

fn from_jwk(jwk: &Jwk) -> Option<Key> {
    let possible = match &jwk.algorithm {
        _ if jwk.common.public_key_use.as_ref().is_some_and(|purpose| *purpose != PublicKeyUse::Signature) => &[][..],
        AlgorithmParameters::RSA(_) => RSA,
        AlgorithmParameters::EllipticCurve(key) if key.curve == EllipticCurve::P256 => &[ES256],
        AlgorithmParameters::EllipticCurve(key) if key.curve == EllipticCurve::P384 => &[ES384],
        AlgorithmParameters::OctetKeyPair(key) if key.curve == EllipticCurve::Ed25519 => &[EdDSA],
        _ => &[],
    };
    let stated = jwk.common.key_algorithm.map(|stated| stated.to_string().parse::<Algorithm>().ok());
    let algorithms: Vec<_> = possible.iter().copied().filter(|&one| stated.is_none_or(|s| s == Some(one))).collect();
    let decoding = DecodingKey::from_jwk(jwk).ok().filter(|_| !algorithms.is_empty())?;
    Some(Key { id: jwk.common.key_id.clone(), algorithms, decoding })
}

/// A `SubjectPublicKeyInfo` is a sequence of the key's kind and its bits.
fn from_der(der: &[u8]) -> Option<Key> {
    let (kind, rest) = contents(contents(der)?.0)?;
    let bits = contents(rest)?.0.strip_prefix(&[0])?;
    let (algorithms, decoding) = match kind {
        _ if kind == &*alg_id::RSA_ENCRYPTION => (RSA, DecodingKey::from_rsa_der(bits)),
        _ if kind == &*alg_id::ECDSA_P256 => (&[ES256][..], DecodingKey::from_ec_der(bits)),
        _ if kind == &*alg_id::ECDSA_P384 => (&[ES384][..], DecodingKey::from_ec_der(bits)),
        _ if kind == &*alg_id::ED25519 => (&[EdDSA][..], DecodingKey::from_ed_der(bits)),
        _ => return None,
    };
    Some(Key { id: None, algorithms: algorithms.into(), decoding })
}

/// What the first DER value holds, and what follows it.
fn contents(der: &[u8]) -> Option<(&[u8], &[u8])> {
    match *der {
        [_, length @ 0..=0x7f, ref rest @ ..] | [_, 0x81, length, ref rest @ ..] => {
            rest.split_at_checked(length.into())
        }
        [_, 0x82, high, low, ref rest @ ..] => rest.split_at_checked(u16::from_be_bytes([high, low]).into()),
        _ => None,
    }
}
