//! A container's link: a pair of virtual cards, one in the daemon's namespace and one in the container's. The host sets
//! up both, and the container may change neither.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
};

use libc::{IFLA_ADDRESS, IFLA_IFNAME, RTM_DELLINK, RTM_NEWLINK};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use nix::{
    sched::{CloneFlags, setns},
    sys::socket::SockProtocol,
};

use super::{Namespace, disable_ipv6, on_own_thread, routing};
use crate::{
    Error,
    addresses::{GUEST, GUEST_MAC_BYTES, TAP_MAC, TAP_NAME},
    netlink::{Socket, attribute, message, nested, text},
};

const GUEST_NAME: &str = "eth0";
const LOOPBACK_INDEX: u32 = 1;
/// The two differ, or the kernel would take up to a second to notice that the link is up.
const GUEST_INDEX: u32 = 2;
const OUR_INDEX: u32 = 3;
const VETH_INFO_PEER: u16 = 1;

#[derive(Debug)]
pub struct Veth {
    /// Both are route sockets.
    ours: Socket,
    guests: Socket,
}

/// A `struct ifinfomsg`.
fn link(index: u32, is_up: bool) -> Vec<u8> {
    let up = libc::IFF_UP.cast_unsigned();
    [0, index, if is_up { up } else { 0 }, up].map(u32::to_ne_bytes).concat()
}

/// A `struct tcmsg`, for the queue that has all of a card's outgoing packets.
fn root_queue(index: u32) -> Vec<u8> {
    [0, index, 1 << 16, u32::MAX, 0].map(u32::to_ne_bytes).concat()
}

fn card(name: &str, address: &[u8]) -> Vec<u8> {
    let one_queue =
        [libc::IFLA_NUM_TX_QUEUES, libc::IFLA_NUM_RX_QUEUES].map(|kind| attribute(kind, &1_u32.to_ne_bytes()));
    [text(IFLA_IFNAME, name), attribute(IFLA_ADDRESS, address), one_queue.concat()].concat()
}

impl Veth {
    /// Joins a container's network namespace to one of [`Namespace::without_link`], in place of any earlier link, and
    /// brings its loopback up. Blocks.
    pub fn connect(namespace: &Namespace, container: &File) -> Result<Self, Error> {
        let connect = || {
            setns(container, CloneFlags::CLONE_NEWNET)?;
            disable_ipv6()?;
            let guests = Socket::new(SockProtocol::NetlinkRoute)?;
            // An earlier daemon's namespace takes a moment to go. An error stays on its socket, so this has its own.
            let _ = Socket::new(SockProtocol::NetlinkRoute)?.request(&[message(
                RTM_DELLINK,
                0,
                &link(GUEST_INDEX, false),
                &[],
            )]);
            let elsewhere = attribute(libc::IFLA_NET_NS_FD, &namespace.handle.as_raw_fd().to_ne_bytes());
            let peer =
                attribute(VETH_INFO_PEER, &[link(OUR_INDEX, false), card(TAP_NAME, &TAP_MAC), elsewhere].concat());
            let kind = nested(
                libc::IFLA_LINKINFO,
                &[text(libc::IFLA_INFO_KIND, "veth"), nested(libc::IFLA_INFO_DATA, &[peer])],
            );
            let pair = [card(GUEST_NAME, &GUEST_MAC_BYTES), kind];
            guests.request(&[
                message(RTM_NEWLINK, 0, &link(LOOPBACK_INDEX, true), &[]),
                message(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &link(GUEST_INDEX, false), &pair),
            ])?;

            setns(&namespace.handle, CloneFlags::CLONE_NEWNET)?;
            let veth = Self { ours: Socket::new(SockProtocol::NetlinkRoute)?, guests };
            veth.ours.request(&[message(RTM_NEWLINK, 0, &link(OUR_INDEX, true), &[])])?;
            routing::route()?;
            veth.bring_up().map(|()| veth)
        };
        on_own_thread(|| connect().map_err(Error::Veth))
    }

    /// Also undoes [`Self::take_down`].
    pub fn bring_up(&self) -> io::Result<()> {
        self.guests.request(&[message(RTM_NEWLINK, 0, &link(GUEST_INDEX, true), &[])])?;
        self.guests.request(&routing::guest_routes(GUEST_INDEX))
    }

    /// Drops every packet, so that the container's sockets stay as they are. Connections outlive a short break.
    pub fn take_down(&self) -> io::Result<()> {
        self.guests.request(&[message(RTM_NEWLINK, 0, &link(GUEST_INDEX, false), &[])])
    }

    /// Has the container's cards, loopback too, drop what they are to send, or stop that. While CRIU restores sockets, one
    /// that sends its queue would be reset if its peer is not there, and the restore would fail.
    pub fn drop_packets(&self, dropping: bool) -> io::Result<()> {
        let no_room = [text(libc::TCA_KIND, "pfifo"), attribute(libc::TCA_OPTIONS, &0_u32.to_ne_bytes())];
        let change = |index| match dropping {
            true => message(libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_REPLACE, &root_queue(index), &no_room),
            false => message(libc::RTM_DELQDISC, 0, &root_queue(index), &[]),
        };
        self.guests.request(&[LOOPBACK_INDEX, GUEST_INDEX].map(change))
    }

    /// Limits each direction with a token bucket, which holds a second's worth. 0 changes nothing.
    pub fn limit(&self, bytes_per_second: u64) -> io::Result<()> {
        // The numbers are those of linux/pkt_sched.h.
        const ETHERNET: u8 = 1;
        let (parameters, rate64, burst) = (1, 4, 6);
        let rate = u32::try_from(bytes_per_second).unwrap_or(u32::MAX);
        let queue_bytes = (rate / 10).max(128 << 10);
        let fields = [rate, 0, 0, 0, queue_bytes, 0, 0].map(u32::to_ne_bytes).concat();
        let options = [
            attribute(parameters, &[&[0, ETHERNET, 0, 0, 0, 0, 0, 0], &fields[..]].concat()),
            attribute(rate64, &bytes_per_second.to_ne_bytes()),
            attribute(burst, &rate.to_ne_bytes()),
        ];
        let bucket = [text(libc::TCA_KIND, "tbf"), nested(libc::TCA_OPTIONS, &options)];
        for (socket, index) in [(&self.ours, OUR_INDEX), (&self.guests, GUEST_INDEX)].into_iter().filter(|_| rate > 0) {
            let fixed = root_queue(index);
            socket.request(&[message(libc::RTM_NEWQDISC, NLM_F_CREATE | NLM_F_REPLACE, &fixed, &bucket)])?;
        }
        Ok(())
    }

    /// Whether a TCP socket in the namespace of this process has the link's address.
    pub fn is_in_use(pid: i32) -> bool {
        let address = format!("{:08X}:", u32::from_ne_bytes(GUEST.octets()));
        let has_it =
            |table| fs::read_to_string(format!("/proc/{pid}/net/{table}")).is_ok_and(|it| it.contains(&address));
        ["tcp", "tcp6"].into_iter().any(has_it)
    }
}
