//! What listens on TCP, from `/proc`.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

use sandtree_proto::{guest::v1::MAX_LISTED_PORTS, v1::ListeningPort};

use crate::sys;

const LISTEN: &str = "0A";

#[derive(Debug, PartialEq)]
pub struct Socket {
    pub address: SocketAddr,
    inode: u64,
}

pub fn sockets() -> io::Result<Vec<Socket>> {
    let mut sockets = Vec::new();
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let lines = match File::open(table) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => BufReader::new(file?).lines(),
        };
        // Listeners come first, and may be followed by very many connections.
        sockets.extend(lines.skip(1).map_while(|line| parse(&line.ok()?)));
    }
    sockets.sort_by_key(|socket| (socket.address.port(), socket.address.ip()));
    // Several workers may each have a socket on one address.
    sockets.dedup_by_key(|socket| socket.address);
    sockets.truncate(MAX_LISTED_PORTS);
    Ok(sockets)
}

pub fn with_processes() -> io::Result<Vec<ListeningPort>> {
    let sockets = sockets()?;
    let mut unowned: HashMap<_, _> = sockets.iter().enumerate().map(|(index, socket)| (socket.inode, index)).collect();
    let describe = |socket: &Socket| ListeningPort {
        port: socket.address.port().into(),
        address: socket.address.ip().to_string(),
        ..Default::default()
    };
    let mut ports: Vec<_> = sockets.iter().map(describe).collect();
    for pid in sys::pids()? {
        if unowned.is_empty() {
            break;
        }
        for descriptor in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
            let target = fs::read_link(descriptor.path()).unwrap_or_default();
            let inode = target.to_str().and_then(|text| text.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok());
            if let Some(index) = inode.and_then(|inode| unowned.remove(&inode)) {
                let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
                (ports[index].pid, ports[index].program) = (pid, String::from_utf8_lossy(name.trim_ascii_end()).into());
            }
        }
    }
    Ok(ports)
}

fn parse(line: &str) -> Option<Socket> {
    let fields: Vec<_> = line.split_ascii_whitespace().collect();
    let (address, port) = fields.get(1)?.split_once(':').filter(|_| fields.get(3) == Some(&LISTEN))?;
    // Each 32 bits of the address are printed as a number in the machine's own order.
    let word = |start| Some(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let address = v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    let port = u16::from_str_radix(port, 16).ok()?;
    Some(Socket { address: SocketAddr::new(address, port), inode: fields.get(9)?.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_address_are_read_and_connections_are_not() {
        let line = |address, state| format!("0: {address} 00000000:0000 {state} 0:0 00:0 0 1000 0 77 1 0 100");
        let listener = |address: &str| Some(Socket { address: address.parse().unwrap(), inode: 77 });
        assert_eq!(parse(&line("0100007F:1F90", "0A")), listener("127.0.0.1:8080"));
        assert_eq!(parse(&line("00000000000000000000000001000000:0050", "0A")), listener("[::1]:80"));
        assert_eq!(parse(&line("0100007F:1F90", "01")), None);
    }
}
