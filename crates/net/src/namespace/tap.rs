//! Makes the tap in the calling thread's namespace.

use std::{fs::OpenOptions, io, os::fd::AsRawFd};

use libc::{c_char, c_short, ifreq};
use socket2::{Domain, Socket, Type};

use crate::addresses::{TAP_MAC, TAP_NAME};

nix::ioctl_write_ptr_bad!(attach, libc::TUNSETIFF, ifreq);
nix::ioctl_write_int_bad!(set_owner, libc::TUNSETOWNER);
nix::ioctl_write_int_bad!(set_persistent, libc::TUNSETPERSIST);
nix::ioctl_write_ptr_bad!(set_mac, libc::SIOCSIFHWADDR, ifreq);
nix::ioctl_write_ptr_bad!(set_flags, libc::SIOCSIFFLAGS, ifreq);

fn fill(field: &mut [c_char], bytes: &[u8]) {
    for (to, from) in field.iter_mut().zip(bytes) {
        *to = c_char::from_ne_bytes([*from]);
    }
}

fn request() -> ifreq {
    // SAFETY: `ifreq` is plain data, for which all zeroes is a valid value.
    let mut request: ifreq = unsafe { std::mem::zeroed() };
    fill(&mut request.ifr_name, TAP_NAME.as_bytes());
    request
}

fn with_flags(flags: libc::c_int) -> io::Result<ifreq> {
    let mut request = request();
    request.ifr_ifru.ifru_flags = c_short::try_from(flags).map_err(io::Error::other)?;
    Ok(request)
}

pub fn create(owner_uid: u32) -> io::Result<()> {
    let tun = OpenOptions::new().read(true).write(true).open("/dev/net/tun")?;
    let control = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let kind = with_flags(libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR)?;
    let up = with_flags(libc::IFF_UP)?;
    let mut address = libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: [0; 14] };
    fill(&mut address.sa_data, &TAP_MAC);
    let mut mac = request();
    mac.ifr_ifru.ifru_hwaddr = address;

    // SAFETY: both descriptors are open, and each pointer is to a whole `ifreq` that outlives its call.
    unsafe {
        attach(tun.as_raw_fd(), &kind)?;
        set_owner(tun.as_raw_fd(), owner_uid.cast_signed())?;
        set_persistent(tun.as_raw_fd(), 1)?;
        set_mac(control.as_raw_fd(), &mac)?;
        set_flags(control.as_raw_fd(), &up)?;
    }
    Ok(())
}
