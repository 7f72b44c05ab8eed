//! SecretService.

use sandtree_proto::v1::{self, secret_service_server::SecretService};
use sandtree_store::Name;
use tonic::{Request, Response};

use super::{Api, Reply, paging};
use crate::{
    error::{Error, blocking},
    network::Kept,
};

fn describe(kept: &Kept) -> v1::Secret {
    v1::Secret {
        name: kept.name.clone(),
        hosts: kept.secret.hosts(),
        header: kept.secret.header().into(),
        update_time: Some(kept.updated.into()),
    }
}

#[tonic::async_trait]
impl SecretService for Api {
    async fn put_secret(&self, request: Request<v1::PutSecretRequest>) -> Reply<v1::PutSecretResponse> {
        let (api, v1::PutSecretRequest { secret, value }) = self.call(request)?;
        let v1::Secret { name, hosts, header, .. } = secret.unwrap_or_default();
        let name: Name = name.parse().map_err(Error::from)?;
        api.note.target(name.as_str());
        let (vault, tenant) = (api.engine.networks.vault.clone(), api.caller.tenant.clone());
        let secret = describe(&blocking(move || vault.put(&tenant, &name, &hosts, &header, value)).await?);
        api.note.detail(secret.hosts.join(","));
        Ok(Response::new(v1::PutSecretResponse { secret: Some(secret) }))
    }

    async fn list_secrets(&self, request: Request<v1::ListSecretsRequest>) -> Reply<v1::ListSecretsResponse> {
        let (api, request) = self.call(request)?;
        let (after, all) =
            (paging::after::<i64>(&request.page_token)?, api.engine.networks.vault.list(&api.caller.tenant));
        let items = all.iter().filter(|kept| Some(kept.seq) > after).map(|kept| Ok((kept.seq, describe(kept))));
        let (secrets, next_page_token) = paging::page(items, request.page_size)?;
        Ok(Response::new(v1::ListSecretsResponse { secrets, next_page_token }))
    }

    async fn delete_secret(&self, request: Request<v1::DeleteSecretRequest>) -> Reply<v1::DeleteSecretResponse> {
        let (api, request) = self.call(request)?;
        api.note.target(&request.name);
        let (vault, tenant) = (api.engine.networks.vault.clone(), api.caller.tenant.clone());
        blocking(move || vault.delete(&tenant, &request.name)).await?;
        Ok(Response::new(v1::DeleteSecretResponse {}))
    }
}
