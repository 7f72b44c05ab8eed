//! The front is the one process that serves HTTP. It holds no model's key, and after its start no operator's token.
//!
//! ```text
//! [gateway]          ─▶ E2B, MCP, REST
//! [gateway.arrakis]  ─▶ Arrakis
//! [agent]            ─▶ Unix socket ─▶ the agent's worker
//! ```

use std::{
    net::{Ipv4Addr, TcpListener},
    time::Duration,
};

use anyhow::{Context, Result};
use sandtree_client::{Client, Config, ErrorReason, Role, TokenFilter, TokenOptions};
use sandtree_daemon::ERASER;
use sandtree_gateway::DaemonCredentials;
use sandtree_home::Home;
use sandtree_service::{server::serve, tenants::Deletions, worker};

use super::unprivileged;
use crate::{
    config::Configuration,
    endpoint::{Endpoint, WorkerSocket, into_async},
};

/// The next start finds the last one's token by this description, so it must not change.
const ARRAKIS_TOKEN: &str = "for the Arrakis face";

pub fn run(home: &Home) -> Result<()> {
    let config = Configuration::of(home)?;
    if !config.gateway.enabled && !config.agent.enabled {
        super::wait_for_parent_to_end();
        return Ok(());
    }
    super::end_with_parent();
    let runtime = super::runtime()?;
    let _inside = runtime.enter();

    let operator = Config::from_home(home.root())?;
    let jwt = config.daemon.jwt.as_ref().map(|jwt| (&*jwt.issuer, &*jwt.audience));
    let credentials = DaemonCredentials::new(&operator.token, jwt);
    let (operator, settings) = (Client::new(operator)?, config.gateway.clone());
    let mut servers = Vec::new();
    if settings.enabled && settings.arrakis.enabled {
        let listener = into_async(arrakis_listener(&config)?)?;
        let client = runtime.block_on(arrakis_client(&operator, &settings.arrakis.tenant))?;
        servers.push((listener, None, sandtree_gateway::arrakis_router(client, settings.arrakis.clone())));
    }
    let worker_socket = WorkerSocket::open(home).context("can't find the agent's socket")?;
    if let Some((listener, tls)) = Endpoint::agent(&config).open(home)? {
        let router = worker::router("agent", worker_socket.path(), tls.is_some());
        servers.push((listener, tls, router));
    }
    let (eraser, gateway) = (super::narrow_client(home, ERASER)?, Endpoint::gateway(&config).open(home)?);
    drop((operator, config));

    let folder = unprivileged::drop_privileges(home, "gateway")?;
    if let Some((listener, tls)) = gateway {
        let port = listener.local_addr()?.port();
        let (daemon, deletions) = (eraser.with_token("")?, Deletions::watch(eraser));
        let router = sandtree_gateway::router(daemon, deletions, credentials, settings, port, tls.is_some(), folder);
        servers.push((listener, tls, router.context("can't use the gateway's folder")?));
    }
    for (listener, tls, router) in servers {
        runtime.spawn(serve(listener, tls, router));
    }
    runtime.block_on(std::future::pending())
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

pub fn check_ports(home: &Home, config: &Configuration) -> Result<()> {
    (config.gateway.enabled && config.gateway.arrakis.enabled).then(|| arrakis_listener(config)).transpose()?;
    Endpoint::gateway(config).check_port(home)?;
    Endpoint::agent(config).check_port(home)
}
