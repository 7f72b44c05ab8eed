//! Who may call, and what can be reached: tokens, network policies, secrets and ports.

use sandtree_client::proto;
use serde_json::{Value, json};

use super::{time, word};

pub fn role(role: proto::Role) -> String {
    word(role.as_str_name(), "ROLE_")
}

pub fn token(token: &proto::Token) -> Value {
    json!({
        "id": token.id,
        "tenant": token.tenant,
        "role": role(token.role()),
        "sandbox_id": token.sandbox_id,
        "description": token.description,
        "creator": token.creator,
        "create_time": time(token.create_time),
        "expire_time": time(token.expire_time),
    })
}

pub fn caller(caller: &proto::GetCallerResponse) -> Value {
    json!({
        "subject": caller.subject,
        "tenant": caller.tenant,
        "role": role(caller.role()),
        "sandbox_id": caller.sandbox_id,
        "expire_time": time(caller.expire_time),
    })
}

/// A mode from a later release must not pass for `none`.
pub fn network_mode(policy: &proto::NetworkPolicy) -> String {
    match policy.mode.try_into() {
        Ok(proto::NetworkMode::Unspecified) => "none".into(),
        Ok(mode) => word(mode.as_str_name(), "NETWORK_MODE_"),
        Err(_) => "unknown".into(),
    }
}

pub fn network(policy: &proto::NetworkPolicy) -> Value {
    json!({"mode": network_mode(policy), "allow": policy.allow, "secrets": policy.secrets})
}

pub fn side_effects(effects: &proto::SideEffects) -> Value {
    let connections = effects.connections.iter().map(|effect| {
        json!({"host": effect.host, "port": effect.port, "count": effect.count, "last_time": time(effect.last_time)})
    });
    json!({"connections": connections.collect::<Value>(), "truncated": effects.truncated})
}

pub fn secret(secret: &proto::Secret) -> Value {
    json!({"name": secret.name, "hosts": secret.hosts, "header": secret.header, "update_time": time(secret.update_time)})
}

pub fn port(port: &proto::ListeningPort) -> Value {
    json!({"port": port.port, "address": port.address, "pid": port.pid, "program": port.program, "reverse": port.reverse})
}

pub fn preview(preview: &proto::CreatePreviewUrlResponse) -> Value {
    json!({"url": preview.url, "path_url": preview.path_url, "expire_time": time(preview.expire_time)})
}
