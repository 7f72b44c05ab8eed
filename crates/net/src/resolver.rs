//! Looks a guest's name up on the host, exactly as the guest spelled it.

use std::net::{IpAddr, Ipv4Addr};

use hickory_resolver::{
    Resolver,
    config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts},
    net::{NetError, runtime::TokioRuntimeProvider},
    proto::rr::Name,
    system_conf::parse_resolv_conf,
};

use crate::error::Denial;

/// Keeps nothing between lookups: the host's settings may change at any time, and a cache would tell one tenant
/// which names another uses.
pub async fn look_up(name: String) -> Result<Vec<IpAddr>, Denial> {
    let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
    let files = tokio::task::spawn_blocking(move || ["/etc/hosts", "/etc/resolv.conf"].map(read));
    let [hosts, settings] = files.await.map_err(Denial::failed)?;
    let (servers, options) = name_servers(&settings);
    look_up_with(&name, &hosts, &servers, options).await
}

/// As in the C library, the default is a server on the host itself.
fn name_servers(resolv_conf: &str) -> (Vec<NameServerConfig>, ResolverOpts) {
    // Search domains are never used, so a malformed one must not make the file unreadable.
    let lines = resolv_conf.lines().filter(|line| !line.starts_with("search") && !line.starts_with("domain"));
    match parse_resolv_conf(lines.collect::<Vec<_>>().join("\n")) {
        Ok((config, options)) => (config.name_servers, options),
        Err(_) => (vec![NameServerConfig::udp_and_tcp(Ipv4Addr::LOCALHOST.into())], ResolverOpts::default()),
    }
}

async fn look_up_with(
    name: &str,
    hosts: &str,
    servers: &[NameServerConfig],
    mut options: ResolverOpts,
) -> Result<Vec<IpAddr>, Denial> {
    // The library would still ask a server for the family of addresses that the file lacks.
    let listed = listed(hosts, name);
    if !listed.is_empty() {
        return Ok(listed);
    }
    // Fully qualified, or search domains could turn it into a name that no policy allowed.
    let name = Name::from_labels(name.split('.').map(str::as_bytes)).map_err(|_| Denial::NoSuchName)?;
    let rounds = std::mem::take(&mut options.attempts).max(1);
    (options.use_hosts_file, options.ip_strategy) = (ResolveHosts::Never, LookupIpStrategy::Ipv4AndIpv6);
    // One at a time and in order. Asked together, a public server's "no such name" could beat an internal one's answer.
    for server in servers.iter().cycle().take(rounds * servers.len()) {
        match ask(server, &name, &options).await {
            Ok(addresses) => return Ok(alternate_families(addresses)),
            Err(error) if error.is_no_records_found() => return Err(Denial::NoSuchName),
            Err(error) => tracing::debug!(%error, server = %server.ip, "a name server failed"),
        }
    }
    Err(Denial::failed("the host's name server did not answer"))
}

async fn ask(server: &NameServerConfig, name: &Name, options: &ResolverOpts) -> Result<Vec<IpAddr>, NetError> {
    let config = ResolverConfig::from_name_servers(vec![server.clone()]);
    let builder = Resolver::builder_with_config(config, TokioRuntimeProvider::default());
    Ok(builder.with_options(options.clone()).build()?.lookup_ip(name.clone()).await?.iter().collect())
}

/// Only the first few are tried, and the host may reach just one family.
fn alternate_families(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.into_iter().partition(IpAddr::is_ipv4);
    (0..v4.len().max(v6.len())).flat_map(|i| [v4.get(i), v6.get(i)]).flatten().copied().collect()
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
    use std::{sync::Arc, time::Duration};

    use parking_lot::Mutex;
    use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE, rdata::RData};
    use tokio::net::UdpSocket;

    use super::*;

    type Asked = Arc<Mutex<Vec<String>>>;

    /// A name server on loopback. It gives every name three addresses, or an error, or with `None` no answer.
    async fn server(code: Option<RCODE>) -> (NameServerConfig, Asked) {
        let (socket, asked) = (UdpSocket::bind("127.0.0.1:0").await.unwrap(), Asked::default());
        let mut config = NameServerConfig::udp(Ipv4Addr::LOCALHOST.into());
        config.connections[0].port = socket.local_addr().unwrap().port();
        let log = asked.clone();
        tokio::spawn(async move {
            let mut buffer = [0; 512];
            while let Ok((length, from)) = socket.recv_from(&mut buffer).await {
                let query = Packet::parse(&buffer[..length]).unwrap();
                let question = query.questions[0].clone();
                log.lock().push(question.qname.to_string());
                let Some(code) = code else { continue };
                let records = match question.qtype {
                    _ if code != RCODE::NoError => Vec::new(),
                    QTYPE::TYPE(TYPE::A) => [1, 2].map(|last| RData::A(Ipv4Addr::new(192, 0, 2, last).into())).into(),
                    _ => vec![RData::AAAA("2001:db8::1".parse::<std::net::Ipv6Addr>().unwrap().into())],
                };
                let mut reply = Packet::new_reply(query.id());
                reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
                *reply.rcode_mut() = code;
                let record = |data| ResourceRecord::new(question.qname.clone(), CLASS::IN, 300, data);
                reply.answers.extend(records.into_iter().map(record));
                reply.questions.push(question);
                socket.send_to(&reply.build_bytes_vec().unwrap(), from).await.unwrap();
            }
        });
        (config, asked)
    }

    async fn found(name: &str, servers: &[&NameServerConfig]) -> Result<String, Denial> {
        let mut options = name_servers("nameserver 127.0.0.1\nsearch searched.test\noptions ndots:5 attempts:1").1;
        options.timeout = Duration::from_secs(2);
        let servers: Vec<_> = servers.iter().copied().cloned().collect();
        let addresses = look_up_with(name, "192.0.2.9 listed.test", &servers, options).await?;
        Ok(addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" "))
    }

    #[tokio::test]
    async fn a_name_is_asked_for_as_it_is_spelled_and_each_time_unless_the_hosts_file_has_it() {
        let (server, asked) = server(Some(RCODE::NoError)).await;
        assert_eq!(found("listed.test", &[&server]).await.unwrap(), "192.0.2.9");
        assert!(asked.lock().is_empty());
        for name in ["short", "a_b.test", "short"] {
            assert_eq!(found(name, &[&server]).await.unwrap(), "192.0.2.1 2001:db8::1 192.0.2.2");
            let asked = std::mem::take(&mut *asked.lock());
            assert!(asked.len() >= 2 && asked.iter().all(|asked| asked == name), "{asked:?}");
        }
    }

    #[tokio::test]
    async fn the_next_server_is_asked_only_after_a_failure_and_a_failure_is_no_missing_name() {
        let (good, asked) = server(Some(RCODE::NoError)).await;
        assert_eq!(found("a.test", &[&server(Some(RCODE::NameError)).await.0, &good]).await, Err(Denial::NoSuchName));
        assert!(asked.lock().is_empty());
        for code in [Some(RCODE::ServerFailure), Some(RCODE::Refused), None] {
            let bad = server(code).await.0;
            assert!(matches!(found("a.test", &[&bad]).await, Err(Denial::Failed(_))), "{code:?}");
            found("a.test", &[&bad, &good]).await.unwrap();
        }
    }

    #[test]
    fn name_servers_come_from_the_settings_in_order() {
        let servers = |text| name_servers(text).0.iter().map(|server| server.ip.to_string()).collect::<Vec<_>>();
        assert_eq!(servers("search a..b\nnameserver 192.0.2.2\nnameserver 192.0.2.1\n"), ["192.0.2.2", "192.0.2.1"]);
        assert_eq!(servers(""), ["127.0.0.1"]);
    }

    #[test]
    fn the_hosts_file_gives_every_address_of_a_name_and_its_aliases() {
        let hosts = "192.0.2.1 a.test A # b\n# 192.0.2.2 a\n\nnonsense a\n2001:db8::1\ta\n";
        let found = |name| listed(hosts, name).iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ");
        assert_eq!(["a", "a.test", "b", "test"].map(found), ["192.0.2.1 2001:db8::1", "192.0.2.1", "", ""]);
    }
}
