//! The routes and nftables rules that bring a guest's packets to the daemon. They track no connections, and setting
//! them again changes nothing. Were they lost, the guest would only lose its network.
//!
//! ```text
//! ip route add local default dev tap0
//!
//! chain steer {
//!     type filter hook prerouting priority mangle
//!     meta mark ADMITTED tproxy to LISTENER accept
//!     tcp flags & syn == 0 accept
//!     ip daddr GATEWAY udp dport 53 accept
//!     queue
//! }
//! ```

use std::{io, net::Ipv4Addr};

use libc::{IPPROTO_TCP, IPPROTO_UDP, RT_SCOPE_HOST, RT_SCOPE_LINK, RT_TABLE_LOCAL, RTN_LOCAL, RTN_UNICAST};
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_REPLACE};
use nix::{net::if_::if_nametoindex, sys::socket::SockProtocol};

use super::{DNS, LISTENER, queue::ADMITTED};
use crate::{
    addresses::{GATEWAY, GUEST, GUEST_MAC_BYTES, TAP_MAC, TAP_NAME},
    netlink::{Socket, attribute, message, nested, number, text},
};

/// Both `AF_INET` and `NFPROTO_IPV4`.
const IPV4: u8 = 2;

/// Makes every address but the guest's a local one, so that a packet that nothing takes gets a reset or an error.
pub fn route() -> io::Result<()> {
    let tap = if_nametoindex(TAP_NAME)?;
    let route = |bits, scope, kind, to: Ipv4Addr| {
        new_route(tap, [bits, RT_TABLE_LOCAL, scope, kind], attribute(libc::RTA_DST, &to.octets()))
    };
    Socket::new(SockProtocol::NetlinkRoute)?.request(&[
        new_address(tap, GATEWAY),
        route(32, RT_SCOPE_LINK, RTN_UNICAST, GUEST),
        route(0, RT_SCOPE_HOST, RTN_LOCAL, Ipv4Addr::UNSPECIFIED),
        new_neighbour(tap, GUEST, &GUEST_MAC_BYTES),
    ])
}

/// For a container's end of the link. A VM's guest agent sets its own.
pub fn guest_routes(link: u32) -> [Vec<u8>; 3] {
    let through_gateway = attribute(libc::RTA_GATEWAY, &GATEWAY.octets());
    let default = new_route(link, [0, libc::RT_TABLE_MAIN, libc::RT_SCOPE_UNIVERSE, RTN_UNICAST], through_gateway);
    [new_address(link, GUEST), default, new_neighbour(link, GATEWAY, &TAP_MAC)]
}

fn set(kind: u16, fixed: &[&[u8]], attributes: &[Vec<u8>]) -> Vec<u8> {
    message(kind, NLM_F_CREATE | NLM_F_REPLACE, &fixed.concat(), attributes)
}

fn new_address(link: u32, address: Ipv4Addr) -> Vec<u8> {
    set(libc::RTM_NEWADDR, &[&[IPV4, 30, 0, 0], &link.to_ne_bytes()], &[attribute(libc::IFA_LOCAL, &address.octets())])
}

fn new_route(link: u32, [bits, table, scope, kind]: [u8; 4], to: Vec<u8>) -> Vec<u8> {
    let fixed = [IPV4, bits, 0, 0, table, libc::RTPROT_STATIC, scope, kind, 0, 0, 0, 0];
    set(libc::RTM_NEWROUTE, &[&fixed], &[to, attribute(libc::RTA_OIF, &link.to_ne_bytes())])
}

/// Learnt neighbours are probed unasked, and all namespaces share one small table of them.
fn new_neighbour(link: u32, address: Ipv4Addr, mac: &[u8]) -> Vec<u8> {
    set(
        libc::RTM_NEWNEIGH,
        &[&[IPV4, 0, 0, 0], &link.to_ne_bytes(), &libc::NUD_PERMANENT.to_ne_bytes(), &[0, 0]],
        &[attribute(libc::NDA_DST, &address.octets()), attribute(libc::NDA_LLADDR, mac)],
    )
}

// From here on, the numbers of attributes are those of linux/netfilter/nf_tables.h.

const NFTABLES: u8 = 10;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NEW_TABLE: u8 = 0;
const NEW_CHAIN: u8 = 3;
const NEW_RULE: u8 = 6;
const DELETE_RULES: u8 = 8;
const TABLE: &str = "sandtree";
const CHAIN: &str = "steer";
const PREROUTING: u32 = 0;
const MANGLE_PRIORITY: i32 = -150;
const META_MARK: u32 = 3;
const META_PROTOCOL: u32 = 16;
const IP_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const SYN: u8 = 2;

/// One transaction, which replaces any rules of an earlier daemon.
pub fn rules(queue: Vec<u8>) -> Vec<Vec<u8>> {
    let batch_marker = |kind| message(kind, 0, &[0, 0, 0, NFTABLES], &[]);
    let change = |kind, flags, attributes: &[Vec<u8>]| {
        let attributes = [text(1, TABLE), attributes.concat()];
        message(u16::from_be_bytes([NFTABLES, kind]), flags, &[IPV4, 0, 0, 0], &attributes)
    };
    let rule = |expressions: &[Vec<u8>]| {
        change(NEW_RULE, NLM_F_CREATE | NLM_F_APPEND, &[text(2, CHAIN), nested(4, expressions)])
    };
    let hook = nested(4, &[number(1, PREROUTING), number(2, MANGLE_PRIORITY.cast_unsigned())]);
    let protocol = |protocol: i32| [meta(META_PROTOCOL), equals(&protocol.to_le_bytes()[..1])].concat();
    vec![
        batch_marker(BATCH_BEGIN),
        change(NEW_TABLE, NLM_F_CREATE, &[]),
        change(NEW_CHAIN, NLM_F_CREATE, &[text(3, CHAIN), hook, text(7, "filter")]),
        change(DELETE_RULES, 0, &[text(2, CHAIN)]),
        rule(&[meta(META_MARK), equals(&ADMITTED.to_ne_bytes()), to_listener(), accept()]),
        rule(&[protocol(IPPROTO_TCP), load(TRANSPORT_HEADER, 13, 1), mask(SYN), equals(&[0]), accept()]),
        rule(&[
            protocol(IPPROTO_UDP),
            load(IP_HEADER, 16, 4),
            equals(&DNS.ip().octets()),
            load(TRANSPORT_HEADER, 2, 2),
            equals(&DNS.port().to_be_bytes()),
            accept(),
        ]),
        rule(&[queue]),
        batch_marker(BATCH_END),
    ]
}

/// Sends a packet to queue 0.
pub fn queue() -> Vec<u8> {
    expression("queue", &[attribute(1, &[0, 0])])
}

/// The same, through the target `NFQUEUE`.
pub fn iptables_queue() -> Vec<u8> {
    expression("target", &[text(1, "NFQUEUE"), number(2, 0), attribute(3, &[0; 8])])
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, attributes)])
}

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, bytes)])
}

// Each of these works on register 1.

fn meta(key: u32) -> Vec<u8> {
    expression("meta", &[number(1, 1), number(2, key)])
}

fn load(header: u32, offset: u32, length: u32) -> Vec<u8> {
    expression("payload", &[number(1, 1), number(2, header), number(3, offset), number(4, length)])
}

fn mask(bits: u8) -> Vec<u8> {
    expression("bitwise", &[number(1, 1), number(2, 1), number(3, 1), value(4, &[bits]), value(5, &[0])])
}

fn equals(bytes: &[u8]) -> Vec<u8> {
    expression("cmp", &[number(1, 1), number(2, 0), value(3, bytes)])
}

fn to_listener() -> Vec<u8> {
    let set = |register, bytes: &[u8]| expression("immediate", &[number(1, register), value(2, bytes)]);
    let tproxy = expression("tproxy", &[number(1, IPV4.into()), number(2, 1), number(3, 2)]);
    [set(1, &LISTENER.ip().octets()), set(2, &LISTENER.port().to_be_bytes()), tproxy].concat()
}

/// Register 0 holds the verdict.
fn accept() -> Vec<u8> {
    expression("immediate", &[number(1, 0), nested(2, &[nested(2, &[number(1, 1)])])])
}
