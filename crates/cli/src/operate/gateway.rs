//! The gateway's process: it takes its ports, gives up what it doesn't need, and ends with its parent.

use std::{
    net::{Ipv4Addr, TcpListener},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use sandtree_client::{Client, Config, ErrorReason, Role, TokenFilter, TokenOptions};
use sandtree_host::Home;

use super::Configuration;

const ARRAKIS_TOKEN: &str = "for the Arrakis face";
const START_DEADLINE: Duration = Duration::from_secs(60);

pub fn run(home: &Home) -> Result<()> {
    super::end_with_parent();
    let config = super::configuration(home)?;
    if !config.gateway.enabled {
        loop {
            std::thread::park();
        }
    }
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let _inside = runtime.enter();
    let (tls, settings) = (tls(&config)?, config.gateway.clone());
    let operator = Client::new(Config::from_home(home.root())?)?;
    let listener = home.gateway_listener(settings.listen, settings.port.map(Into::into))?;
    if settings.arrakis.enabled {
        let (listener, arrakis) = (arrakis_listener(&config)?, settings.arrakis.clone());
        let client = runtime.block_on(arrakis_client(&operator, &arrakis.tenant))?;
        let listener = asynchronous(listener)?;
        runtime.spawn(sandtree_gateway::serve_arrakis(listener, client, arrakis));
    }
    let daemon = operator.with_token("")?;
    home.publish_gateway(listener.local_addr()?, tls.is_some(), config.host.name.as_deref())?;
    drop((operator, config));

    let folder = super::unprivileged::enter(home, "gateway")?;
    let Err(error) = runtime.block_on(sandtree_gateway::serve(asynchronous(listener)?, tls, daemon, settings, folder));
    Err(error).context("can't use the gateway's folder")
}

fn asynchronous(listener: TcpListener) -> Result<tokio::net::TcpListener> {
    listener.set_nonblocking(true)?;
    Ok(tokio::net::TcpListener::from_std(listener)?)
}

/// Beyond loopback it has the daemon's certificate. On loopback, clients need trust none.
pub fn tls(config: &Configuration) -> Result<Option<sandtree_daemon::TlsAcceptor>> {
    let listen = config.gateway.listen;
    let needed = config.daemon.tls.as_ref().filter(|_| !listen.to_canonical().is_loopback());
    sandtree_daemon::tls_acceptor(needed, listen).context("[gateway]")
}

fn arrakis_listener(config: &Configuration) -> Result<TcpListener> {
    let port = config.gateway.arrakis.port.get();
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .with_context(|| format!("can't listen on port {port}, which [gateway.arrakis] names"))
}

/// With a user's token of the tenant, in place of the last start's.
async fn arrakis_client(operator: &Client, tenant: &str) -> Result<Client> {
    while !operator.health().await.unwrap_or(false) {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    for old in operator.tokens(TokenFilter::default().tenant(tenant)).await.context("[gateway.arrakis] tenant")? {
        if old.description == ARRAKIS_TOKEN
            && let Err(error) = operator.revoke_token(&old.id).await
            && error.reason() != ErrorReason::TokenNotFound
        {
            return Err(error.into());
        }
    }
    let options = TokenOptions::default().tenant(tenant).role(Role::User).description(ARRAKIS_TOKEN);
    Ok(operator.with_token(&operator.create_token(options).await?.secret)?)
}

/// For `up`, before it starts anything.
pub fn check_ports(home: &Home, config: &Configuration) -> Result<()> {
    let settings = &config.gateway;
    if settings.enabled {
        settings.port.map(|port| home.gateway_listener(settings.listen, Some(port.get()))).transpose()?;
        settings.arrakis.enabled.then(|| arrakis_listener(config)).transpose()?;
    }
    Ok(())
}

/// Its URL, once it has one.
pub fn wait_until_ready(home: &Home) -> Result<String> {
    let start = Instant::now();
    loop {
        match home.gateway_url() {
            Ok(url) => return Ok(url),
            Err(_) if start.elapsed() > START_DEADLINE => {
                bail!("the daemon is up, but the gateway is not{}", home.log_ends())
            }
            Err(_) => std::thread::sleep(Duration::from_millis(100)),
        }
    }
}
