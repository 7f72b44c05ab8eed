//! What `--json` prints. Keys are the protocol's field names, and are only ever added.

mod access;
mod operations;

pub use access::*;
pub use operations::*;
use prost_types::{Duration, Timestamp};
use sandtree_client::{RolledBack, proto};
use serde_json::{Value, json};

/// An enum's value as one word: `SANDBOX_STATE_RUNNING` without `SANDBOX_STATE_`, in lower case.
fn word(name: &str, prefix: &str) -> String {
    name.strip_prefix(prefix).unwrap_or(name).to_lowercase()
}

pub fn state(sandbox: &proto::Sandbox) -> String {
    sandbox_state(sandbox.state())
}

pub fn sandbox_state(state: proto::SandboxState) -> String {
    word(state.as_str_name(), "SANDBOX_STATE_")
}

pub fn snapshot_kind(snapshot: &proto::Snapshot) -> String {
    word(snapshot.kind().as_str_name(), "SNAPSHOT_KIND_")
}

pub fn command_state(command: &proto::Command) -> String {
    command.result.map_or("running".into(), |result| word(result.reason().as_str_name(), "END_REASON_"))
}

pub fn file_kind(file: &proto::FileInfo) -> String {
    word(file.kind().as_str_name(), "FILE_KIND_")
}

pub fn file_event_kind(event: &proto::FileEvent) -> String {
    word(event.kind().as_str_name(), "FILE_EVENT_KIND_")
}

pub fn change_kind(kind: proto::ChangeKind) -> String {
    word(kind.as_str_name(), "CHANGE_KIND_")
}

pub fn process_change_kind(change: &proto::ProcessChange) -> String {
    match change.kind() {
        proto::ChangeKind::Added => "started".into(),
        proto::ChangeKind::Removed => "ended".into(),
        kind => change_kind(kind),
    }
}

fn time(time: Option<Timestamp>) -> Value {
    time.map(|time| time.to_string()).into()
}

fn seconds(duration: Option<Duration>) -> Value {
    duration.map(|duration| duration.seconds as f64 + f64::from(duration.nanos) / 1e9).into()
}

fn size(size: Option<proto::Size>) -> Value {
    let size = size.unwrap_or_default();
    json!({"cpus": size.cpus, "memory_mib": size.memory_mib, "disk_mib": size.disk_mib})
}

fn defaults(defaults: &Option<proto::Defaults>) -> Value {
    let defaults = defaults.clone().unwrap_or_default();
    json!({"user": defaults.user, "cwd": defaults.cwd, "env": defaults.env, "timeout_seconds": seconds(defaults.timeout)})
}

pub fn sandbox(sandbox: &proto::Sandbox) -> Value {
    json!({
        "id": sandbox.id,
        "state": state(sandbox),
        "failure": sandbox.failure,
        "crash": sandbox.crash.as_ref().map(|crash| json!({
            "cause": word(crash.cause().as_str_name(), "CRASH_CAUSE_"),
            "detail": crash.detail,
            "files_kept": crash.files_kept,
        })),
        "paused_for_memory": sandbox.paused_for_memory,
        "template": sandbox.template,
        "size": size(sandbox.size),
        "defaults": defaults(&sandbox.defaults),
        "labels": sandbox.labels,
        "network": network(&sandbox.network.clone().unwrap_or_default()),
        "epoch": sandbox.epoch,
        "snapshot_id": sandbox.snapshot_id,
        "create_time": time(sandbox.create_time),
        "lifecycle": lifecycle(sandbox.lifecycle.unwrap_or_default()),
        "expire_time": time(sandbox.expire_time),
        "checkpoints": checkpoints(sandbox.checkpoints.unwrap_or_default()),
        "tree_id": sandbox.tree_id,
        "nearest_snapshot_id": sandbox.nearest_snapshot_id,
        "limits": limits(sandbox.limits.unwrap_or_default()),
        "tenant": sandbox.tenant,
    })
}

fn limits(limits: proto::Limits) -> Value {
    let or_none = |limit: u64| Some(limit).filter(|limit| *limit != 0);
    json!({
        "processes": or_none(limits.processes.into()),
        "disk_bytes_per_second": or_none(limits.disk_bytes_per_second),
        "network_bytes_per_second": or_none(limits.network_bytes_per_second),
    })
}

pub fn rolled_back(rolled_back: &RolledBack) -> Value {
    json!({
        "sandbox": sandbox(&rolled_back.sandbox),
        "kept": rolled_back.kept.as_ref().map(snapshot),
        "undone_commands": rolled_back.undone_commands,
        "side_effects": side_effects(&rolled_back.side_effects),
    })
}

fn lifecycle(lifecycle: proto::Lifecycle) -> Value {
    let action = |action, default| match action {
        proto::ExpiryAction::Unspecified => String::from(default),
        action => word(action.as_str_name(), "EXPIRY_ACTION_"),
    };
    let or_never = |duration: Option<Duration>| seconds(duration.filter(|duration| *duration != Duration::default()));
    json!({
        "lifetime_seconds": or_never(lifecycle.lifetime),
        "after_lifetime": action(lifecycle.after_lifetime(), "delete"),
        "idle_time_seconds": or_never(lifecycle.idle_time),
        "after_idle_time": action(lifecycle.after_idle_time(), "pause"),
        "no_wake": lifecycle.no_wake,
    })
}

fn checkpoints(policy: proto::CheckpointPolicy) -> Value {
    match policy.mode() {
        proto::CheckpointMode::Unspecified => Value::Null,
        mode => json!({"mode": word(mode.as_str_name(), "CHECKPOINT_MODE_"), "keep": policy.keep}),
    }
}

pub fn snapshot(snapshot: &proto::Snapshot) -> Value {
    json!({
        "id": snapshot.id,
        "name": snapshot.name,
        "parent_id": snapshot.parent_id,
        "kind": snapshot_kind(snapshot),
        "sandbox_id": snapshot.sandbox_id,
        "template": snapshot.template,
        "size": size(snapshot.size),
        "labels": snapshot.labels,
        "memory_bytes": snapshot.memory_bytes,
        "disk_bytes": snapshot.disk_bytes,
        "create_time": time(snapshot.create_time),
        "expire_time": time(snapshot.expire_time),
        "tree_id": snapshot.tree_id,
        "commands": snapshot.commands,
        "command_count": snapshot.command_count,
        "git_commit": snapshot.git_commit,
        "cold_only_reason": snapshot.cold_only_reason,
    })
}

pub fn diff(diff: &proto::DiffSnapshotsResponse) -> Value {
    let files = diff
        .files
        .iter()
        .map(|change| json!({"kind": change_kind(change.kind()), "file": change.file.as_ref().map(file)}));
    let processes = diff
        .processes
        .iter()
        .map(|change| json!({"kind": process_change_kind(change), "pid": change.pid, "argv": change.argv}));
    json!({"files": files.collect::<Value>(), "processes": processes.collect::<Value>()})
}

pub fn store_check(report: &proto::CheckStoreResponse) -> Value {
    use proto::damage::Subject;
    let damage = report.damage.iter().map(|damage| {
        let mut entry = json!({
            "snapshot_id": "", "template": "", "file_digest": "", "name": damage.name, "problem": damage.problem,
        });
        match &damage.subject {
            Some(Subject::SnapshotId(id)) => entry["snapshot_id"] = json!(id),
            Some(Subject::Template(name)) => entry["template"] = json!(name),
            Some(Subject::FileDigest(digest)) => entry["file_digest"] = json!(digest),
            None => {}
        }
        entry
    });
    json!({
        "checked_snapshots": report.checked_snapshots,
        "checked_files": report.checked_files,
        "damage": damage.collect::<Value>(),
    })
}

pub fn template(template: &proto::Template) -> Value {
    json!({
        "name": template.name,
        "image_digests": template.image_digests,
        "snapshot": template.snapshot,
        "start": template.start.as_ref().map(|start| json!({"argv": start.argv, "ready_argv": start.ready_argv})),
        "cached": template.cached,
        "description": template.description,
        "size": size(template.size),
        "defaults": defaults(&template.defaults),
        "create_time": time(template.create_time),
        "shared": template.shared,
        "tenant": template.tenant,
        "warm_pool": template.warm_pool,
    })
}

pub fn command(command: &proto::Command) -> Value {
    let (reference, spec) = (command.r#ref.clone().unwrap_or_default(), command.spec.clone().unwrap_or_default());
    json!({
        "id": reference.command_id,
        "sandbox_id": reference.sandbox_id,
        "epoch": reference.epoch,
        "state": command_state(command),
        "argv": spec.argv,
        "user": spec.user,
        "cwd": spec.cwd,
        "service": spec.service,
        "background": spec.background,
        "terminal": spec.terminal.is_some(),
        "pid": command.pid,
        "restarts": command.restarts,
        "start_time": time(command.start_time),
        "stdout_bytes": command.stdout_bytes,
        "stderr_bytes": command.stderr_bytes,
        "result": command.result.map(|result| json!({
            "exit_code": result.exit_code,
            "signal": result.signal,
            "duration_seconds": seconds(result.duration),
            "cpu_seconds": seconds(result.cpu_time),
            "peak_memory_bytes": result.peak_memory_bytes,
        })),
    })
}

pub fn file(file: &proto::FileInfo) -> Value {
    json!({
        "path": file.path,
        "kind": file_kind(file),
        "size": file.size,
        "mode": file.mode,
        "uid": file.uid,
        "gid": file.gid,
        "owner": file.owner,
        "group": file.group,
        "modify_time": time(file.modify_time),
        "link_target": file.link_target,
    })
}

pub fn file_event(event: &proto::FileEvent) -> Value {
    json!({"kind": file_event_kind(event), "path": event.path, "is_folder": event.is_folder})
}
