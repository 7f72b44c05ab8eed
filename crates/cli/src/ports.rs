//! `sandtree ports`, `forward` and `preview`.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use sandtree_client::{Client, PreviewOptions, Sandbox};
use tokio::net::{TcpListener, lookup_host};

use crate::{args, failure, print, signals};

/// A client or a guest that tries again and again would otherwise fill the terminal.
const REPEAT_AFTER: Duration = Duration::from_secs(5);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the TCP ports that a sandbox listens on
    Ports {
        id: String,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Join a port of this machine to one of a sandbox, until Ctrl-C
    Forward {
        id: String,
        /// LOCAL is on this machine's loopback, or on ADDRESS; 0 is any free port. One number means both
        #[arg(value_name = "[ADDRESS:]LOCAL:PORT", value_parser = route)]
        route: Route,
        /// The sandbox listens on PORT, and reaches the server on LOCAL
        #[arg(long)]
        reverse: bool,
    },
    /// Print a URL with which anybody can reach a sandbox's web server
    Preview {
        id: String,
        #[arg(value_parser = value_parser!(u16).range(1..))]
        port: u16,
        /// How long the URL works, such as 90s, 10m, 2h or 7d [default: 1h]
        #[arg(long, value_name = "D", value_parser = args::duration)]
        lifetime: Option<Duration>,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    address: Option<String>,
    local: u16,
    port: u16,
}

fn route(text: &str) -> Result<Route, String> {
    let number = |text: &str| text.parse::<u16>().ok().filter(|_| !text.starts_with('+'));
    let mut parts = text.rsplitn(3, ':');
    let port = parts.next().and_then(number).filter(|port| *port != 0);
    let local = parts.next().map_or(port, number);
    match (parts.next().map(|address| address.trim_matches(['[', ']'])), local, port) {
        (address, Some(local), Some(port)) if address != Some("") => {
            Ok(Route { address: address.map(Into::into), local, port })
        }
        _ => Err("expected ports from 1 to 65535, as in 8080, 9000:8080 or 0.0.0.0:9000:8080".into()),
    }
}

pub async fn run(client: &Client, command: Command) -> Result<ExitCode> {
    match command {
        Command::Ports { id, json } => {
            let heads = ["PORT", "ADDRESS", "PID", "PROGRAM"];
            print::listing(&client.sandbox(id).ports().await?, json, heads, |port| {
                let pid = if port.pid == 0 { String::new() } else { port.pid.to_string() };
                let program = if port.reverse { "(forward --reverse)".into() } else { port.program.clone() };
                [port.port.to_string(), port.address.clone(), pid, program]
            })?;
        }
        Command::Forward { id, route, reverse: false } => {
            return signals::until_stopped(forward(&client.sandbox(id), route)).await;
        }
        Command::Forward { id, route, reverse: true } => {
            return signals::until_stopped(reverse(&client.sandbox(id), route)).await;
        }
        Command::Preview { id, port, lifetime, json } => {
            ensure!(lifetime != Some(Duration::ZERO), "a preview URL always expires, so --lifetime can't be 0");
            let options = lifetime.into_iter().fold(PreviewOptions::default(), PreviewOptions::lifetime);
            let preview = client.sandbox(id).preview_url(port, options).await?;
            if json { print::message(&preview) } else { print::line(print::escape(&preview.url)) }?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn forward(sandbox: &Sandbox, Route { address, local, port }: Route) -> Result<ExitCode> {
    // A wrong id or token should show now, and not at the first connection.
    sandbox.info().await?;
    let host = address.as_deref().unwrap_or("127.0.0.1");
    let listener = TcpListener::bind((host, local)).await.with_context(|| format!("can't listen on {host}:{local}"))?;
    let bound = listener.local_addr()?;
    if !bound.ip().is_loopback() {
        print::note(format_args!("whoever can reach {bound} can reach the sandbox's port, with no token"));
    }
    print::line(format_args!("forwarding {bound} to {}:{port}", sandbox.id()))?;
    match sandbox.forward(listener, port, reporter()).await? {}
}

async fn reverse(sandbox: &Sandbox, Route { address, local, port }: Route) -> Result<ExitCode> {
    ensure!(local != 0, "with --reverse, LOCAL is the port of a server on this machine, so it can't be 0");
    let server: Vec<SocketAddr> = match address {
        Some(host) => {
            lookup_host((host.as_str(), local)).await.with_context(|| format!("can't find {host}"))?.collect()
        }
        None => vec![(Ipv4Addr::LOCALHOST, local).into(), (Ipv6Addr::LOCALHOST, local).into()],
    };
    let first = server.first().context("that name has no address")?;
    let listening = sandbox.listen(port).await?;
    print::line(format_args!("forwarding {}:{port} to {first}", sandbox.id()))?;
    match listening.forward(&server, reporter()).await? {}
}

fn reporter() -> impl FnMut(sandtree_client::Error) {
    let mut last: Option<Instant> = None;
    let mut unreported = 0;
    move |error| {
        if last.is_some_and(|reported| reported.elapsed() < REPEAT_AFTER) {
            unreported += 1;
            return;
        }
        let others = if unreported == 0 { String::new() } else { format!(" (and {unreported} more before it)") };
        print::note(format_args!("a connection failed{others}: {}", failure::causes(&error.into())));
        (last, unreported) = (Some(Instant::now()), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_names_an_address_only_if_it_is_written() {
        let parsed = |address: Option<&str>, local, port| Ok(Route { address: address.map(Into::into), local, port });
        assert_eq!(route("8080"), parsed(None, 8080, 8080));
        assert_eq!(route("0:65535"), parsed(None, 0, 65535));
        assert_eq!(route("0.0.0.0:1:2"), parsed(Some("0.0.0.0"), 1, 2));
        assert_eq!(route("[::1]:1:2"), parsed(Some("::1"), 1, 2));
        for bad in ["", "0", "1:0", "1:65536", "65536:1", ":1", "1:", ":1:2", "+1", "host:1", "1:2:x"] {
            assert!(route(bad).is_err(), "{bad}");
        }
    }
}
