//! The loopback interface and the network card. Every guest has the same address, in a namespace of its own.

mod stale_connections;

use std::{
    fs, io,
    net::Ipv4Addr,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

pub use self::stale_connections::abort_stale_connections;
use crate::{
    failure::log,
    sys::{Context, check},
};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 2);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
/// It answers DNS too.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 1);
const INTERFACE: &str = "eth0";

pub fn set_up() -> io::Result<()> {
    let control = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    bring_up(&control, "lo", libc::IFF_LOOPBACK).context("bring up the loopback interface")?;
    if !Path::new("/sys/class/net").join(INTERFACE).exists() {
        return Ok(());
    }
    // Before the card is up, or IPv6 would solicit routers. A kernel may be built without it.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{INTERFACE}/disable_ipv6"), "1");
    configure(&control).context("bring up the network card")?;
    name_the_gateway_as_resolver();
    Ok(())
}

/// Best effort: a sandbox whose `/etc` is ruined must still boot.
pub fn name_the_gateway_as_resolver() {
    if let Err(error) = write_resolv_conf(Path::new("/etc/resolv.conf")) {
        log(format_args!("set up /etc/resolv.conf: {error}"));
    }
}

fn configure(control: &OwnedFd) -> io::Result<()> {
    interface_ioctl(control, INTERFACE, libc::SIOCSIFADDR, |request| {
        request.ifr_ifru.ifru_addr = socket_address(ADDRESS)
    })?;
    interface_ioctl(control, INTERFACE, libc::SIOCSIFNETMASK, |request| {
        request.ifr_ifru.ifru_netmask = socket_address(NETMASK)
    })?;
    bring_up(control, INTERFACE, libc::IFF_BROADCAST)?;
    // SAFETY: `rtentry` is plain data, for which all zeroes is a valid value.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = socket_address(GATEWAY);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: `route` is a whole `rtentry`, which names no device.
    check(unsafe { libc::ioctl(control.as_raw_fd(), libc::SIOCADDRT as libc::Ioctl, &raw mut route) }).map(drop)
}

fn bring_up(control: &OwnedFd, name: &str, flags: libc::c_int) -> io::Result<()> {
    let flags = i16::try_from(libc::IFF_UP | flags).map_err(io::Error::other)?;
    interface_ioctl(control, name, libc::SIOCSIFFLAGS, |request| request.ifr_ifru.ifru_flags = flags)
}

fn interface_ioctl(
    control: &OwnedFd,
    name: &str,
    what: libc::c_ulong,
    fill: impl FnOnce(&mut libc::ifreq),
) -> io::Result<()> {
    // SAFETY: `ifreq` is plain data, for which all zeroes is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    copy(name.as_bytes(), &mut request.ifr_name);
    fill(&mut request);
    // SAFETY: each of our requests takes a whole `ifreq`.
    check(unsafe { libc::ioctl(control.as_raw_fd(), what as libc::Ioctl, &raw mut request) }).map(drop)
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut socket_address = libc::sockaddr { sa_family: AddressFamily::Inet as libc::sa_family_t, sa_data: [0; 14] };
    // After the port.
    copy(&address.octets(), &mut socket_address.sa_data[2..]);
    socket_address
}

fn copy(bytes: &[u8], field: &mut [libc::c_char]) {
    for (to, from) in field.iter_mut().zip(bytes) {
        *to = libc::c_char::from_ne_bytes([*from]);
    }
}

/// An image has its builder's servers there, or a link to a service that doesn't run here.
fn write_resolv_conf(path: &Path) -> io::Result<()> {
    let text = format!("nameserver {GATEWAY}\n");
    let has_same_size = fs::symlink_metadata(path).is_ok_and(|file| file.is_file() && file.len() == text.len() as u64);
    if has_same_size && fs::read(path)? == text.as_bytes() {
        return Ok(());
    }
    let _ = fs::remove_file(path);
    fs::write(path, text)
}

/// Whether a VM's network card has ever sent a packet.
pub fn has_sent() -> bool {
    fs::read("/sys/class/net/eth0/statistics/tx_packets").is_ok_and(|count| count != b"0\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_in_place_of_resolv_conf_is_replaced_and_not_followed() {
        let etc = tempfile::tempdir().unwrap();
        let path = etc.path().join("resolv.conf");
        std::os::unix::fs::symlink("systemd/stub-resolv.conf", &path).unwrap();
        write_resolv_conf(&path).unwrap();
        assert!(!path.is_symlink());
        assert_eq!(fs::read_to_string(path).unwrap(), "nameserver 169.254.0.1\n");
    }
}
