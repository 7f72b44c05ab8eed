//! Rules, secrets, addresses, and what guests send.

use std::net::IpAddr;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{Invalid, Rule, UpstreamProxy, first_message::FirstMessage, fuzzing, limits, rule::Domain};

#[track_caller]
fn assert_invalid<T: std::fmt::Debug>(result: Result<T, Invalid>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} doesn't say {words:?}");
}

#[test]
fn a_rule_is_kept_in_one_form_or_refused_with_the_reason() {
    for (given, kept) in
        [(" PyPI.org. ", "pypi.org"), ("*.a.test:443-443", "*.a.test:443"), ("192.0.2.7/32:1-9", "192.0.2.7:1-9")]
    {
        assert_eq!(given.parse::<Rule>().unwrap().to_string(), kept);
    }
    let longest = format!("{}b", "a.".repeat(126));
    assert!(longest.parse::<Rule>().is_ok());
    for (given, words) in [
        ("", "no name"),
        ("https://pypi.org", "not a URL"),
        ("pypi.org/simple", "no name"),
        ("*", "`open`"),
        ("a*.test", "wildcard"),
        ("bücher.test", "xn--"),
        ("127.1", "no name"),
        ("192.0.2.7/24", "first address"),
        ("2001:db8::1", "IPv6"),
        ("a.test:0", "ports"),
        ("a.test:65536", "ports"),
        ("a.test:9-1", "ports"),
        (&format!("{longest}b"), "no name"),
        (&"a".repeat(64), "no name"),
    ] {
        assert_invalid(given.parse::<Rule>(), words);
    }
}

#[test]
fn a_wildcard_matches_whole_labels_below_its_name() {
    let allows = |name| allow(&["*.a.test"]).check_name(&Domain::parse(name).unwrap()).is_ok();
    assert_eq!(
        ["x.a.test", "y.x.a.test", "a.test", "xa.test", "x.a.test.b"].map(allows),
        [true, true, false, false, false]
    );
}

#[test]
fn a_policy_past_its_limits_is_refused() {
    let policy = |rules, secrets| Policy::new(Mode::AllowList, &vec!["a.test"; rules], vec!["key".into(); secrets]);
    assert!(policy(limits::RULES, limits::POLICY_SECRETS).is_ok());
    assert_invalid(policy(limits::RULES + 1, 0), "at most 256 rules");
    assert_invalid(policy(0, limits::POLICY_SECRETS + 1), "at most 32 secrets");
    assert_invalid(Policy::new(Mode::Open, &["a.test"], Vec::new()), "allow-list");
}

#[test]
fn a_secret_past_its_limits_is_refused() {
    let secret = |hosts, header, value| Secret::new(&vec!["a.test"; hosts], &"h".repeat(header), &"v".repeat(value));
    assert!(secret(limits::SECRET_HOSTS, limits::HEADER_NAME_BYTES, limits::SECRET_BYTES).is_ok());
    for (hosts, header, value, words) in [
        (0, 1, 1, "1 to 32 hosts"),
        (limits::SECRET_HOSTS + 1, 1, 1, "1 to 32 hosts"),
        (1, limits::HEADER_NAME_BYTES + 1, 1, "1 to 128 bytes"),
        (1, 1, 0, "1 to 8192 bytes"),
        (1, 1, limits::SECRET_BYTES + 1, "1 to 8192 bytes"),
    ] {
        assert_invalid(secret(hosts, header, value), words);
    }
    assert_invalid(Secret::new(&["192.0.2.7"], "h", "v"), "names");
    assert_invalid(Secret::new(&["a.test"], "Host", "v"), "can't set");
    assert_invalid(Secret::new(&["a.test"], "h", "v\r\nx: y"), "line break");
}

#[test]
fn settings_that_make_no_sense_are_refused() {
    for url in [
        "proxy.test:3128",
        "https://proxy.test",
        "http://",
        "http://proxy.test:x",
        "http://u:%4@proxy.test",
        "http://a/b",
    ] {
        assert_invalid(UpstreamProxy::try_from(url.to_owned()), "http://[USER");
    }
    assert_invalid(authority().trust("text"), "no certificate");
    assert_invalid(authority().trust("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"), "damaged");
}

/// This only judges addresses: nothing is sent to any of them.
#[test]
fn an_address_is_forbidden_in_every_form_unless_the_operator_allows_it() {
    let host: IpAddr = "203.0.113.9".parse().unwrap();
    let permits = |allow: &[&str], deny: &[&str], address: &str| {
        let parse = |ranges: &[&str]| ranges.iter().map(|range| range.parse().unwrap()).collect();
        let ranges = Ranges { allow: parse(allow), deny: parse(deny) };
        ranges.check_with(address.parse().unwrap(), &|address| Ok(address == host)).is_ok()
    };
    let forbidden = "0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 168.63.129.16 169.254.169.254 172.31.0.1 192.0.0.192
        192.168.0.1 198.19.0.1 224.0.0.1 255.255.255.255 203.0.113.9";
    for (addresses, expected) in [(forbidden, false), ("198.51.100.1 172.32.0.1 100.128.0.1", true)] {
        for address in addresses.split_whitespace() {
            let bits = address.parse::<Ipv4Addr>().unwrap().to_bits();
            let six_to_four = format!("2002:{:x}:{:x}::1", bits >> 16, bits & 0xffff);
            for form in [address.into(), format!("::ffff:{address}"), format!("64:ff9b::{address}"), six_to_four] {
                assert_eq!(permits(&[], &[], &form), expected, "{form}");
            }
        }
    }
    for address in ["::", "::1", "::10.0.0.1", "fe80::1", "fd00:ec2::254", "ff02::1", "2001::1", "64:ff9b:1::1"] {
        assert!(!permits(&[], &[], address), "{address}");
    }
    assert!(permits(&[], &[], "2001:db8::1") && !permits(&[], &["2001:db8::/32"], "2001:db8::1"));
    assert!(
        permits(&["10.0.0.0/8"], &[], "10.1.2.3") && !permits(&["10.0.0.0/8"], &["10.1.0.0/16"], "::ffff:10.1.2.3")
    );
    assert!(permits(&["203.0.113.9/32"], &[], "203.0.113.9") && !permits(&["203.0.113.0/24"], &[], "203.0.113.9"));
    // The real routing table, which has all of loopback as the host's.
    let loopback = Ranges { allow: vec!["127.0.0.0/8".parse().unwrap()], deny: Vec::new() };
    assert_eq!(loopback.check(FORBIDDEN.into()), Err("an address of the host"));
}

fn client_hello(name: &str) -> Vec<u8> {
    let builder = rustls::ClientConfig::builder_with_provider(crate::authority::provider());
    let config =
        builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(rustls::RootCertStore::empty());
    let connection =
        rustls::ClientConnection::new(config.with_no_client_auth().into(), name.to_owned().try_into().unwrap());
    let mut hello = Vec::new();
    connection.unwrap().write_tls(&mut hello).unwrap();
    hello
}

#[test]
fn on_the_web_no_way_of_splitting_an_opening_hides_its_host() {
    let (hello, name) = (client_hello("a.test"), Domain::parse("a.test"));
    let records =
        hello[5..].chunks(7).flat_map(|part| [&[22, 3, 1, 0, u8::try_from(part.len()).unwrap()], part].concat());
    for (bytes, expected) in [
        (records.collect(), FirstMessage::Tls(name.clone())),
        (hello, FirstMessage::Tls(name.clone())),
        (b"\r\nGET / HTTP/1.1\r\nhOST: A.test:80\r\n\r\n".to_vec(), FirstMessage::Http(name)),
    ] {
        assert!((1..bytes.len()).all(|length| FirstMessage::parse(&bytes[..length], true).is_none()));
        assert_eq!(FirstMessage::parse(&bytes, true), Some(expected));
    }
    assert_eq!(FirstMessage::parse(b"PRI * HTTP/2.0\r\n\r\n", true), Some(FirstMessage::Other));
    assert_eq!(FirstMessage::parse(&[22, 3, 1, 0, 4, 1, 0, 0, 0], false), Some(FirstMessage::Unreadable));
    for other in [&b"GET key\r\n"[..], b"SSH-2.0-x\r\n", b"abc", b"\0\0\0\x08"] {
        assert_eq!(FirstMessage::parse(other, false), Some(FirstMessage::Other));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_damage_to_a_message_panics_a_parser(changes in prop::collection::vec(any::<(u8, u8)>(), 0..4), length in 0..300usize) {
        let packet = [&[0x45, 0, 0, 0, 0, 0, 0, 0, 0, 6][..], &[1; 30]].concat();
        for mut bytes in [question("a.test", TYPE::A), client_hello("a.test"), packet, b"*.a.test:1-2".to_vec()] {
            for &(place, byte) in &changes {
                let place = usize::from(place) % bytes.len();
                bytes[place] = byte;
            }
            bytes.truncate(length);
            for parse in [fuzzing::packet, fuzzing::query, fuzzing::opening, fuzzing::rule] {
                parse(&bytes);
            }
        }
    }
}
