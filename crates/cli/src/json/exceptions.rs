//! Where `--json` differs from the protocol. Programs read these forms, so they stay; a new message needs none.

use prost_reflect::{DynamicMessage, ReflectMessage};
use sandtree_client::proto::{self, ChangeKind, NetworkMode};
use serde_json::{Value, json};

use super::{typed, word};

/// Messages that are printed with their defaults when they are unset.
pub const NEVER_NULL: [&str; 10] = [
    "CheckpointPolicy",
    "CommandRef",
    "CommandSpec",
    "Defaults",
    "Holding",
    "Lifecycle",
    "Limits",
    "NetworkPolicy",
    "SideEffects",
    "Size",
];

pub fn apply(message: &DynamicMessage, mut object: Value) -> Value {
    match message.descriptor().name() {
        "CheckpointPolicy" if object["mode"] == "unspecified" => return Value::Null,
        "Command" => {
            let (reference, spec) = (remove(&mut object, "ref"), remove(&mut object, "spec"));
            object["id"] = reference["command_id"].clone();
            for (from, keys) in
                [(&reference, &["sandbox_id", "epoch"][..]), (&spec, &["argv", "user", "cwd", "service", "background"])]
            {
                keys.iter().for_each(|key| object[key] = from[key].clone());
            }
            object["terminal"] = json!(!spec["terminal"].is_null());
            object["state"] = command_state(&typed(message)).into();
            remove(&mut object, "stdin_bytes");
        }
        "CommandResult" => drop(remove(&mut object, "reason")),
        "FileInfo" => drop(remove(&mut object, "change_time")),
        "Lifecycle" => {
            replace(&mut object["after_lifetime"], "unspecified", "delete");
            replace(&mut object["after_idle_time"], "unspecified", "pause");
            replace(&mut object["lifetime_seconds"], 0.0, ());
            replace(&mut object["idle_time_seconds"], 0.0, ());
        }
        "Limits" => object.as_object_mut().into_iter().flatten().for_each(|(_, limit)| replace(limit, 0, ())),
        "NetworkPolicy" => object["mode"] = network_mode(&typed(message)).into(),
        "ProcessChange" => object["kind"] = process_change_kind(&typed(message)).into(),
        "Sandbox" => drop(remove(&mut object, "recovery_epoch")),
        "SandboxStats" => replace(&mut object["cpu_seconds"], (), 0.0),
        "Start" => drop(remove(&mut object, "ready_timeout_seconds")),
        "Template" => drop(remove(&mut object, "warm_script")),
        _ => {}
    }
    object
}

fn remove(object: &mut Value, key: &str) -> Value {
    object.as_object_mut().and_then(|object| object.remove(key)).unwrap_or_default()
}

/// `()` is null.
fn replace(value: &mut Value, old: impl Into<Value>, new: impl Into<Value>) {
    if *value == old.into() {
        *value = new.into();
    }
}

pub fn command_state(command: &proto::Command) -> String {
    command.result.map_or("running".into(), |result| word(result.reason()))
}

/// A mode from a later release must not pass for `none`.
pub fn network_mode(policy: &proto::NetworkPolicy) -> String {
    match NetworkMode::try_from(policy.mode) {
        Ok(NetworkMode::Unspecified) => "none".into(),
        Ok(mode) => word(mode),
        Err(_) => "unknown".into(),
    }
}

pub fn process_change_kind(change: &proto::ProcessChange) -> String {
    match change.kind() {
        ChangeKind::Added => "started".into(),
        ChangeKind::Removed => "ended".into(),
        kind => word(kind),
    }
}
