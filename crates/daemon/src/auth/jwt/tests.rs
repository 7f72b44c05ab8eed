use std::time::Instant;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use rcgen::KeyPair;
use sandtree_common::ConfigFile;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use super::*;
use crate::auth::tls;

/// Made with OpenSSL, and good until the year 10000.
const RSA_JWT: &str = include_str!("../../../fixtures/access/rsa.jwt").trim_ascii();
const RSA_JWKS: &str = include_str!("../../../fixtures/access/rsa.jwks");
const RSA_PEM: &str = include_str!("../../../fixtures/access/rsa.pem");

fn over(mut base: Value, changes: Value) -> Value {
    let fields = base.as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    base
}

fn configured(changes: Value) -> anyhow::Result<JwtVerifier> {
    JwtVerifier::new(&serde_json::from_value(over(json!({"issuer": "issuer", "audience": "sandtree"}), changes))?)
}

fn trusting(keys: &str, changes: Value) -> JwtVerifier {
    configured(over(json!({"keys": ConfigFile::new("keys", keys)}), changes)).unwrap()
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn claims(changes: Value) -> Value {
    let good =
        json!({"iss": "issuer", "aud": "sandtree", "sub": "ada", "exp": now() + 600, "tenant": "acme", "role": "user"});
    over(good, changes)
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

fn signed(key: &KeyPair, changes: Value) -> String {
    let key = EncodingKey::from_ec_der(&key.serialize_der());
    jsonwebtoken::encode(&Header::new(Algorithm::ES256), &claims(changes), &key).unwrap()
}

#[test]
fn every_kind_of_key_verifies_from_pem_and_rsa_from_a_jwks() {
    let kinds = [
        (&rcgen::PKCS_ECDSA_P256_SHA256, Algorithm::ES256),
        (&rcgen::PKCS_ECDSA_P384_SHA384, Algorithm::ES384),
        (&rcgen::PKCS_ED25519, Algorithm::EdDSA),
    ];
    let mut pem = new_key().public_key_pem() + &RSA_PEM.replace('\n', "\r\n");
    let jwts = kinds.map(|(kind, algorithm)| {
        let key = KeyPair::generate_for(kind).unwrap();
        pem += &key.public_key_pem();
        let encoding = if algorithm == Algorithm::EdDSA { EncodingKey::from_ed_der } else { EncodingKey::from_ec_der };
        jsonwebtoken::encode(&Header::new(algorithm), &claims(json!({})), &encoding(&key.serialize_der())).unwrap()
    });
    let from_pem = trusting(&pem, json!({}));
    for jwt in jwts.iter().map(String::as_str).chain([RSA_JWT]) {
        assert_eq!(from_pem.check(jwt).unwrap().subject, "jwt:ada");
    }
    let caller = trusting(RSA_JWKS, json!({})).check(RSA_JWT).unwrap();
    assert_eq!((caller.tenant.as_str(), caller.role), ("acme", Role::User));
    assert_eq!(caller.expires, Some(UNIX_EPOCH + END_OF_TIME));
}

#[test]
fn a_jwt_is_refused_with_the_reason() {
    let key = new_key();
    let jwts = trusting(&key.public_key_pem(), json!({}));
    let good = signed(&key, json!({"sub": "x".repeat(MAX_JWT_SUBJECT_BYTES), "nbf": now() + 5}));
    jwts.check(&good).unwrap();
    let as_secret = EncodingKey::from_secret(key.public_key_pem().as_bytes());
    let payload = good.split('.').nth(1).unwrap();
    for (jwt, words) in [
        (signed(&new_key(), json!({})), "none of the issuer's keys"),
        (
            jsonwebtoken::encode(&Header::default(), &claims(json!({})), &as_secret).unwrap(),
            "none of the issuer's keys",
        ),
        (format!("{}.{payload}.", BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#)), "unsigned"),
        (signed(&key, json!({"iss": "other"})), "another issuer"),
        (signed(&key, json!({"aud": "other"})), "another audience"),
        (signed(&key, json!({"iss": null})), "`iss`"),
        (signed(&key, json!({"aud": null})), "`aud`"),
        (signed(&key, json!({"exp": null})), "`exp`"),
        (signed(&key, json!({"nbf": now() + 3600})), "not valid yet"),
        (signed(&key, json!({"tenant": null})), "`tenant`"),
        (signed(&key, json!({"tenant": "../x"})), "is not a tenant"),
        (signed(&key, json!({"tenant": "default"})), "`allow_default_tenant`"),
        (signed(&key, json!({"role": "root"})), "`role`"),
        (signed(&key, json!({"sub": "x".repeat(MAX_JWT_SUBJECT_BYTES + 1)})), "256 bytes"),
    ] {
        let error = jwts.check(&jwt).unwrap_err();
        assert!(error.message.contains(words), "{error} doesn't say {words}");
    }
    let known = sandtree_proxy::DaemonCredentials::new("", Some((&jwts.settings.issuer, &jwts.settings.audience)));
    assert!(known.contains(&good) && !known.contains(&signed(&key, json!({"aud": "an application"}))));
}

#[test]
fn the_operator_chooses_the_claims_and_the_highest_role() {
    let key = new_key();
    for (settings, claims, tenant, role) in [
        (json!({}), json!({"role": "admin"}), "acme", Role::User),
        (json!({"max_role": "admin"}), json!({"role": "admin"}), "acme", Role::Admin),
        (json!({"default_role": "viewer"}), json!({"role": null}), "acme", Role::Viewer),
        (json!({"tenant_claim": "https://x.example/org"}), json!({"https://x.example/org": "b"}), "b", Role::User),
        (json!({"role_claim": "/realm/roles"}), json!({"realm": {"roles": ["x", "viewer"]}}), "acme", Role::Viewer),
    ] {
        let caller = trusting(&key.public_key_pem(), settings).check(&signed(&key, claims)).unwrap();
        assert_eq!((caller.tenant.as_str(), caller.role), (tenant, role));
    }
}

#[test]
fn too_many_keys_or_none_that_is_public_are_refused() {
    let error = |text: &str| keys::parse(text).err().map(|error| error.to_string());
    assert_eq!(error(&RSA_PEM.repeat(keys::MAX_JWT_KEYS)), None);
    assert!(error(&RSA_PEM.repeat(keys::MAX_JWT_KEYS + 1)).unwrap().contains("the most is 32"));
    let private = new_key().serialize_pem();
    for text in [r#"{"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}"#, &RSA_JWKS.replace("\"sig\"", "\"enc\""), &private] {
        assert!(error(text).unwrap().contains("it has no RSA"));
    }
}

/// An issuer on loopback, with TLS, that gives these answers in turn.
async fn fetching(answers: Vec<String>) -> JwtVerifier {
    let (listener, settings) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), tls::tests::settings());
    let address = listener.local_addr().unwrap();
    let acceptor = tls::acceptor(Some(&settings), address.ip()).unwrap().unwrap();
    tokio::spawn(async move {
        for body in answers {
            let mut stream = BufReader::new(acceptor.accept(listener.accept().await.unwrap().0).await.unwrap());
            while stream.read_line(&mut String::new()).await.unwrap() > 2 {}
            let answer = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
            // The client hangs up on an answer that is too long.
            let _ = stream.write_all(answer.as_bytes()).await;
            let _ = stream.shutdown().await;
        }
    });
    configured(json!({"keys_url": format!("https://{address}/keys"), "keys_url_ca": settings.certificate})).unwrap()
}

#[tokio::test]
async fn a_jwks_past_its_limit_leaves_the_last_keys_in_place() {
    let padded = |bytes: usize| RSA_JWKS.to_owned() + &" ".repeat(bytes - RSA_JWKS.len());
    let jwts = fetching([0, 1].map(|more| padded(source::MAX_JWKS_BYTES + more)).into()).await;
    assert!(jwts.check(RSA_JWT).unwrap_err().message.contains("not fetched"));
    jwts.refresh(jwts.source.as_ref().unwrap()).await.unwrap();
    assert!(jwts.refresh(jwts.source.as_ref().unwrap()).await.unwrap_err().to_string().contains("256 KiB"));
    jwts.check(RSA_JWT).unwrap();
}

#[tokio::test]
async fn an_unknown_key_brings_a_refresh_and_a_withdrawn_key_ends_its_jwts() {
    let key = new_key();
    let jwts = fetching(vec![RSA_JWKS.into(), key.public_key_pem()]).await;
    let accepted = async |jwt: &str| {
        let start = Instant::now();
        while jwts.check(jwt).is_err() {
            assert!(start.elapsed() < Duration::from_secs(10), "the keys were not fetched");
            tokio::task::yield_now().await;
        }
    };
    let rotation = async {
        accepted(RSA_JWT).await;
        tokio::time::pause();
        tokio::time::advance(REFRESH_AT_MOST_EVERY).await;
        tokio::time::resume();
        accepted(&signed(&key, json!({}))).await;
    };
    tokio::select! {
        () = jwts.keep_fresh() => {}
        () = rotation => {}
    }
    assert!(jwts.check(RSA_JWT).is_err());
}
