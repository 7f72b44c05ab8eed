//! The gateway's process: it takes its ports, gives up what it doesn't need, and ends with its parent.

use std::{
    net::{Ipv4Addr, TcpListener},
    time::Duration,
};

use anyhow::{Context, Result};
use sandtree_client::{Client, Config, ErrorReason, Role, TokenFilter, TokenOptions};
use sandtree_host::Home;

use super::{
    Configuration,
    service::{Front, asynchronous},
};

const ARRAKIS_TOKEN: &str = "for the Arrakis face";

pub fn run(home: &Home) -> Result<()> {
    let config = super::configuration(home)?;
    let (front, settings) = (Front::gateway(&config), config.gateway.clone());
    let runtime = front.runtime()?;
    let _inside = runtime.enter();
    let operator = Client::new(Config::from_home(home.root())?)?;
    if settings.arrakis.enabled {
        let (listener, arrakis) = (arrakis_listener(&config)?, settings.arrakis.clone());
        let client = runtime.block_on(arrakis_client(&operator, &arrakis.tenant))?;
        runtime.spawn(sandtree_gateway::serve_arrakis(asynchronous(listener)?, client, arrakis));
    }
    let (daemon, (listener, tls)) = (operator.with_token("")?, front.open(home)?);
    drop((operator, config));

    let folder = super::unprivileged::enter(home, "gateway")?;
    let Err(error) = runtime.block_on(sandtree_gateway::serve(listener, tls, daemon, settings, folder));
    Err(error).context("can't use the gateway's folder")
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
    Front::gateway(config).check_port(home)
}
