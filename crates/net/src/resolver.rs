//! Looks a guest's name up on the host, exactly as the guest spelled it.

use std::{
    fs,
    net::{IpAddr, ToSocketAddrs},
};

use crate::outside::Denial;

/// It blocks.
pub fn look_up(name: &str) -> Result<Vec<IpAddr>, Denial> {
    // The C library would not find a name with a last dot in this file.
    let listed = listed(&fs::read_to_string("/etc/hosts").unwrap_or_default(), name);
    if !listed.is_empty() {
        return Ok(listed);
    }
    // Without that dot, the host's search domains would turn a name into one that no policy allowed.
    match (format!("{name}."), 0).to_socket_addrs() {
        Ok(found) => Ok(found.map(|address| address.ip()).collect()),
        // The standard library keeps only the text of EAI_AGAIN. These are glibc's and musl's.
        Err(error) if ["Temporary failure", "Try again"].iter().any(|words| error.to_string().contains(words)) => {
            Err(Denial::failed("the host's name server did not answer"))
        }
        Err(_) => Err(Denial::NoSuchName),
    }
}

fn listed(hosts: &str, name: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?;
        words.any(|word| word.eq_ignore_ascii_case(name)).then(|| address.parse().ok())?
    };
    hosts.lines().filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_file_gives_every_address_of_a_name_and_its_aliases() {
        let hosts = "192.0.2.1 a.test A # b\n# 192.0.2.2 a\n\nnonsense a\n2001:db8::1\ta\n";
        let found = |name| listed(hosts, name).iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ");
        assert_eq!(["a", "a.test", "b", "test"].map(found), ["192.0.2.1 2001:db8::1", "192.0.2.1", "", ""]);
    }
}
