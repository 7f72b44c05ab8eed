//! SandboxService.

use sandtree_backend::CrashCause;
use sandtree_common::{Error, Result, bail, limits};
use sandtree_net::PolicyChange;
use sandtree_node::{
    CreateOptions, CreateSource, RequestContext, RolledBack, SandboxInfo, SandboxUpdate, SnapshotOptions,
    model::SnapshotKind,
};
use sandtree_proto::{v1, v1::create_sandbox_request::Source};

use super::{
    Call,
    handler::Replies,
    network::{policy_from_wire, policy_to_wire},
    paging, policies, snapshots, wire,
};

const DEFAULT_TEMPLATE: &str = "base";

fn encode(SandboxInfo { id, tenant, view, defaults, network, nearest_snapshot, failure }: SandboxInfo) -> v1::Sandbox {
    let meta = &*view.meta;
    let crash = failure.map(|(detail, crash)| {
        let cause = if crash.cause == CrashCause::Guest { v1::CrashCause::Guest } else { v1::CrashCause::Host };
        v1::Crash { cause: cause.into(), detail, files_kept: crash.disk.is_some() }
    });
    v1::Sandbox {
        id: id.to_string(),
        tenant: tenant.to_string(),
        state: view.state().into(),
        failure: meta.failure().unwrap_or_default().0,
        crash,
        paused_for_memory: meta.paused_for_memory,
        recovery_epoch: meta.recovery_epoch,
        template: meta.profile.template.clone(),
        size: wire::from_size(meta.profile.size),
        limits: Some(policies::from_limits(meta.limits)),
        defaults: wire::from_defaults(defaults),
        labels: meta.labels.clone(),
        network: Some(policy_to_wire(&network)),
        epoch: meta.epoch,
        snapshot_id: view.head.to_string(),
        create_time: Some(meta.created.into()),
        lifecycle: Some(policies::from_lifecycle(meta.lifecycle)),
        expire_time: meta.expires.map(Into::into),
        checkpoints: Some(policies::from_checkpoints(meta.checkpoints)),
        tree_id: view.tree.to_string(),
        nearest_snapshot_id: wire::text(&nearest_snapshot),
    }
}

fn limit_wait(context: &mut RequestContext, max_wait: Option<prost_types::Duration>) -> Result<()> {
    let Some(max_wait) = max_wait else { return Ok(()) };
    let wait = max_wait.try_into().ok().filter(|wait| *wait <= limits::WAIT);
    let wait = wait.ok_or_else(|| Error::invalid(format!("the wait must be 0 to {} s", limits::WAIT.as_secs())))?;
    context.deadline = context.deadline.at_most(wait);
    Ok(())
}

pub async fn create(call: Call, request: v1::CreateSandboxRequest) -> Result<v1::CreateSandboxResponse> {
    let (source, template) = match request.source {
        Some(Source::Snapshot(name)) => (Some(CreateSource::Snapshot { name, cold: request.cold }), String::new()),
        _ if request.cold => bail!(InvalidArgument, "a cold boot needs a snapshot"),
        Some(Source::Template(name)) if !name.is_empty() => (None, name),
        _ => (None, DEFAULT_TEMPLATE.into()),
    };
    let options = CreateOptions {
        source: source.unwrap_or_else(|| CreateSource::Template(template.clone())),
        size: wire::size_options(request.size),
        env: request.env,
        labels: request.labels,
        network: policy_from_wire(request.network.unwrap_or_default())?,
        lifecycle: policies::lifecycle(request.lifecycle.unwrap_or_default())?,
        checkpoints: policies::checkpoints(request.checkpoints.unwrap_or_default())?,
        limits: policies::sandbox_limits(request.limits.unwrap_or_default())?,
    };
    let create = async || {
        let mut context = call.context.clone();
        limit_wait(&mut context, request.max_wait)?;
        let sandbox = context.create_sandbox(&request.request_id, options.clone()).await?;
        Ok(v1::CreateSandboxResponse { sandbox: Some(encode(sandbox)) })
    };
    let mut build = match create().await {
        Err(missing) => call.api.builds.build_recipe(&call.context, &template, missing)?,
        created => return created,
    };
    while build.next().await?.is_some() {}
    create().await
}

pub async fn fork(mut call: Call, request: v1::ForkSandboxRequest) -> Result<v1::ForkSandboxResponse> {
    limit_wait(&mut call.context, request.max_wait)?;
    let forks = call.context.fork(&request.request_id, &request.sandbox_id, request.count, request.labels).await?;
    Ok(v1::ForkSandboxResponse { sandboxes: forks.into_iter().map(encode).collect() })
}

pub async fn get(call: Call, request: v1::GetSandboxRequest) -> Result<v1::GetSandboxResponse> {
    Ok(v1::GetSandboxResponse { sandbox: Some(encode(call.context.get_sandbox(&request.sandbox_id).await?)) })
}

pub async fn list(call: Call, request: v1::ListSandboxesRequest) -> Result<v1::ListSandboxesResponse> {
    let found =
        call.context.list_sandboxes(&request.labels, &request.page_token, paging::rows(request.page_size)).await?;
    let (sandboxes, next_page_token) =
        paging::page(found.into_iter().map(|(key, info)| (key, encode(info))), request.page_size);
    Ok(v1::ListSandboxesResponse { sandboxes, next_page_token })
}

pub async fn update(call: Call, request: v1::UpdateSandboxRequest) -> Result<v1::UpdateSandboxResponse> {
    let (keep_rules, keep_secrets) = (request.keep_network_rules, request.keep_network_secrets);
    // Only the parts that change are checked.
    let change = |given: v1::NetworkPolicy| {
        let secrets = if keep_secrets { Vec::new() } else { given.secrets.clone() };
        let to =
            policy_from_wire(v1::NetworkPolicy { secrets, ..if keep_rules { Default::default() } else { given } })?;
        Ok::<_, Error>(PolicyChange { to, keep_rules, keep_secrets })
    };
    let update = SandboxUpdate {
        lifecycle: request.lifecycle.map(policies::lifecycle).transpose()?,
        checkpoints: request.checkpoints.map(policies::checkpoints).transpose()?,
        network: request.network.map(change).transpose()?,
        renew: None,
    };
    Ok(v1::UpdateSandboxResponse {
        sandbox: Some(encode(call.context.update_sandbox(&request.sandbox_id, update).await?)),
    })
}

pub async fn renew(call: Call, request: v1::RenewSandboxRequest) -> Result<v1::RenewSandboxResponse> {
    let lifetime = request.lifetime.map(|lifetime| wire::duration("the lifetime", lifetime)).transpose()?;
    let sandbox = call.context.renew(&request.sandbox_id, lifetime.map(Option::unwrap_or_default)).await?;
    Ok(v1::RenewSandboxResponse { sandbox: Some(encode(sandbox)) })
}

pub async fn delete(call: Call, request: v1::DeleteSandboxRequest) -> Result<v1::DeleteSandboxResponse> {
    call.context.delete_sandbox(&request.sandbox_id).await.map(|()| v1::DeleteSandboxResponse {})
}

pub async fn rollback(call: Call, request: v1::RollbackSandboxRequest) -> Result<v1::RollbackSandboxResponse> {
    let mut keep = SnapshotOptions::new(SnapshotKind::Requested);
    keep.name = wire::optional(&request.keep_name)?;
    let keep = Some(keep).filter(|keep| request.keep || keep.name.is_some());
    let RolledBack { sandbox, kept, report } =
        call.context.roll_back(&request.request_id, &request.sandbox_id, Some(request.snapshot), keep).await?;
    let (sandbox, kept) = (Some(encode(sandbox)), kept.map(snapshots::encode));
    Ok(v1::RollbackSandboxResponse { sandbox, kept, side_effects: Some(report.side_effects) })
}

pub async fn undo_command(call: Call, request: v1::UndoCommandRequest) -> Result<v1::UndoCommandResponse> {
    let RolledBack { sandbox, kept, report } =
        call.context.roll_back(&request.request_id, &request.sandbox_id, None, None).await?;
    let (sandbox, kept) = (Some(encode(sandbox)), kept.map(snapshots::encode));
    let (undone_commands, side_effects) = (report.undone, Some(report.side_effects));
    Ok(v1::UndoCommandResponse { sandbox, kept, undone_commands, side_effects })
}

pub async fn pause(call: Call, request: v1::PauseSandboxRequest) -> Result<v1::PauseSandboxResponse> {
    Ok(v1::PauseSandboxResponse { sandbox: Some(encode(call.context.pause(&request.sandbox_id).await?)) })
}

pub async fn resume(call: Call, request: v1::ResumeSandboxRequest) -> Result<v1::ResumeSandboxResponse> {
    Ok(v1::ResumeSandboxResponse { sandbox: Some(encode(call.context.resume(&request.sandbox_id).await?)) })
}

pub async fn read_log(call: Call, request: v1::ReadSandboxLogRequest) -> Result<Replies<v1::ReadSandboxLogResponse>> {
    let sandbox = call.context.sandbox(&request.sandbox_id)?;
    let end = sandbox.log_end().await;
    Ok(Replies::unfold((sandbox, 0), move |(sandbox, offset)| async move {
        let next = if offset < end || request.follow { sandbox.read_log(offset).await? } else { None };
        Ok(next.map(|(data, offset)| (v1::ReadSandboxLogResponse { data }, (sandbox, offset))))
    }))
}
