//! SecretService.

use sandtree_common::Result;
use sandtree_node::StoredSecret;
use sandtree_proto::v1;

use super::{Call, paging};

fn encode(StoredSecret { name, secret, updated, .. }: StoredSecret) -> v1::Secret {
    v1::Secret { name, hosts: secret.hosts(), header: secret.header().into(), update_time: Some(updated.into()) }
}

pub async fn put(call: Call, request: v1::PutSecretRequest) -> Result<v1::PutSecretResponse> {
    let v1::Secret { name, hosts, header, .. } = request.secret.unwrap_or_default();
    Ok(v1::PutSecretResponse {
        secret: Some(encode(call.context.put_secret(name.parse()?, hosts, header, request.value).await?)),
    })
}

pub async fn list(call: Call, request: v1::ListSecretsRequest) -> Result<v1::ListSecretsResponse> {
    let after = paging::after::<i64>(&request.page_token)?;
    let items = call.context.secrets().into_iter().filter(|it| Some(it.seq) > after).map(|it| (it.seq, encode(it)));
    let (secrets, next_page_token) = paging::page(items, request.page_size);
    Ok(v1::ListSecretsResponse { secrets, next_page_token })
}

pub async fn delete(call: Call, request: v1::DeleteSecretRequest) -> Result<v1::DeleteSecretResponse> {
    call.context.delete_secret(request.name).await.map(|()| v1::DeleteSecretResponse {})
}
