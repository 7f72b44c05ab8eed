//! Every method: who may call it, and its handler. One that is not here can't be called.

use std::{any::type_name, collections::HashMap, sync::LazyLock};

use Scope::*;
use futures::FutureExt;
use sandtree_common::Result;
use sandtree_node::Role::{self, *};
use tower::ServiceExt;

use super::{
    Call, builds, code, commands, daemon, desktop, diffs, files,
    handler::{Handler, Input, Output, handler},
    metrics, operations, ports, sandboxes, secrets, snapshots, templates, tenants, tokens,
};

pub const METRICS: &str = "/metrics";
pub const TAKE_BUILD: &str = "/sandtree.builder.v1.BuilderService/TakeBuild";
pub const TAKE_RECIPE: &str = "/sandtree.builder.v1.BuilderService/TakeRecipe";
pub const WATCH_DELETIONS: &str = "/sandtree.deletions.v1.DeletionService/WatchDeletions";
pub const REVOKE_TOKEN: &str = "/sandtree.v1.TokenService/RevokeToken";

/// Whether a token that is limited to one sandbox may call it. The node then keeps the call to that sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    OneSandbox,
    WholeTenant,
}

pub struct Method {
    pub least_role: Role,
    pub scope: Scope,
    pub handler: Handler,
    /// The names of its handler's request and response, which a test holds to the protocol.
    #[cfg_attr(not(test), expect(dead_code))]
    types: [&'static str; 2],
}

fn rpc<I: Input, O: Output, F>(name: &str, least_role: Role, scope: Scope, handle: fn(Call, I) -> F) -> (String, Method)
where
    F: Future<Output = Result<O>> + Send + 'static,
{
    let path = if name.starts_with('/') { name.into() } else { format!("/sandtree.v1.{name}") };
    (path, Method { least_role, scope, handler: handler(handle), types: [type_name::<I>(), type_name::<O>()] })
}

fn reflection(version: &str) -> (String, Method) {
    let handler: Handler =
        Box::new(|call, request| call.api.standard.clone().oneshot(request).map(|Ok(response)| response).boxed());
    let path = format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
    (path, Method { least_role: Viewer, scope: OneSandbox, handler, types: [""; 2] })
}

/// By path.
pub static METHODS: LazyLock<HashMap<String, Method>> = LazyLock::new(|| {
    let metrics: Handler = Box::new(|call, _| metrics::metrics(call).boxed());
    HashMap::from([
        rpc("BuildService/BuildTemplate", User, WholeTenant, builds::build_template),
        rpc("BuildService/PrepareTemplate", User, WholeTenant, builds::prepare_template),
        rpc("CodeService/CreateContext", User, OneSandbox, code::create_context),
        rpc("CodeService/DeleteContext", User, OneSandbox, code::delete_context),
        rpc("CodeService/ListContexts", Viewer, OneSandbox, code::list_contexts),
        rpc("CodeService/RestartContext", User, OneSandbox, code::restart_context),
        rpc("CodeService/RunCode", User, OneSandbox, code::run_code),
        rpc("CommandService/GetCommand", Viewer, OneSandbox, commands::get),
        rpc("CommandService/KillCommand", User, OneSandbox, commands::kill),
        rpc("CommandService/ListCommands", Viewer, OneSandbox, commands::list),
        rpc("CommandService/ReadOutput", Viewer, OneSandbox, commands::read_output),
        rpc("CommandService/ResizeTerminal", User, OneSandbox, commands::resize_terminal),
        rpc("CommandService/RunCommand", User, OneSandbox, commands::run),
        rpc("CommandService/SignalCommand", User, OneSandbox, commands::signal),
        rpc("CommandService/StartCommand", User, OneSandbox, commands::start_command),
        rpc("CommandService/WaitCommand", Viewer, OneSandbox, commands::wait),
        rpc("CommandService/WriteInput", User, OneSandbox, commands::write_input),
        rpc("DaemonService/CheckStore", Admin, WholeTenant, daemon::check_store),
        rpc("DaemonService/Drain", Admin, WholeTenant, daemon::drain),
        rpc("DaemonService/GetDaemon", Viewer, OneSandbox, daemon::get_daemon),
        rpc("DaemonService/GetDiskUsage", Admin, WholeTenant, daemon::get_disk_usage),
        rpc("DaemonService/Prune", Admin, WholeTenant, daemon::prune),
        rpc("DaemonService/VerifySnapshot", Admin, WholeTenant, daemon::verify_snapshot),
        rpc("DesktopService/GetScreenshot", Viewer, OneSandbox, desktop::get_screenshot),
        rpc("DesktopService/SendInput", User, OneSandbox, desktop::send_input),
        rpc("DiffService/DiffSnapshots", Viewer, OneSandbox, diffs::diff),
        rpc("DiffService/GetPatch", Viewer, OneSandbox, diffs::get_patch),
        rpc("FileService/DownloadFolder", Viewer, OneSandbox, files::pack),
        rpc("FileService/ListFolder", Viewer, OneSandbox, files::list_folder),
        rpc("FileService/MakeFolder", User, OneSandbox, files::make_folder),
        rpc("FileService/MoveFile", User, OneSandbox, files::move_file),
        rpc("FileService/ReadFile", Viewer, OneSandbox, files::read_file),
        rpc("FileService/RemoveFile", User, OneSandbox, files::remove_file),
        rpc("FileService/SetFileAttributes", User, OneSandbox, files::set_metadata),
        rpc("FileService/StatFile", Viewer, OneSandbox, files::stat_file),
        rpc("FileService/UploadFolder", User, OneSandbox, files::unpack),
        rpc("FileService/WatchFolder", Viewer, OneSandbox, files::watch_folder),
        rpc("FileService/WriteFile", User, OneSandbox, files::write_file),
        rpc("OperationsService/ListAuditEntries", Viewer, OneSandbox, operations::audit_entries),
        rpc("OperationsService/ListSandboxStats", Viewer, OneSandbox, operations::sandbox_stats),
        rpc("OperationsService/ListUsage", Viewer, WholeTenant, operations::list_usage),
        rpc("OperationsService/WatchEvents", Viewer, OneSandbox, operations::watch_events),
        rpc("PortService/CreatePreviewUrl", User, OneSandbox, ports::preview_url),
        rpc("PortService/ListPorts", Viewer, OneSandbox, ports::list_ports),
        rpc("PortService/OpenReversePort", User, OneSandbox, ports::reverse),
        rpc("PortService/Tunnel", User, OneSandbox, ports::tunnel),
        rpc("SandboxService/CreateSandbox", User, WholeTenant, sandboxes::create),
        rpc("SandboxService/DeleteSandbox", User, OneSandbox, sandboxes::delete),
        rpc("SandboxService/ForkSandbox", User, WholeTenant, sandboxes::fork),
        rpc("SandboxService/GetSandbox", Viewer, OneSandbox, sandboxes::get),
        rpc("SandboxService/ListSandboxes", Viewer, OneSandbox, sandboxes::list),
        rpc("SandboxService/PauseSandbox", User, OneSandbox, sandboxes::pause),
        rpc("SandboxService/ReadSandboxLog", Viewer, OneSandbox, sandboxes::read_log),
        rpc("SandboxService/RenewSandbox", User, OneSandbox, sandboxes::renew),
        rpc("SandboxService/ResumeSandbox", User, OneSandbox, sandboxes::resume),
        rpc("SandboxService/RollbackSandbox", User, OneSandbox, sandboxes::rollback),
        rpc("SandboxService/UndoCommand", User, OneSandbox, sandboxes::undo_command),
        // It sets the network policy, which could hand the sandbox any of the tenant's secrets.
        rpc("SandboxService/UpdateSandbox", User, WholeTenant, sandboxes::update),
        rpc("SecretService/DeleteSecret", User, WholeTenant, secrets::delete),
        rpc("SecretService/ListSecrets", Viewer, WholeTenant, secrets::list),
        rpc("SecretService/PutSecret", User, WholeTenant, secrets::put),
        rpc("SnapshotService/CreateSnapshot", User, OneSandbox, snapshots::create),
        rpc("SnapshotService/DeleteSnapshot", User, OneSandbox, snapshots::delete),
        rpc("SnapshotService/ExportSnapshot", User, WholeTenant, snapshots::export),
        rpc("SnapshotService/GetSnapshot", Viewer, OneSandbox, snapshots::get),
        rpc("SnapshotService/ImportSnapshot", User, WholeTenant, snapshots::import),
        rpc("SnapshotService/ListSnapshots", Viewer, OneSandbox, snapshots::list),
        rpc("TemplateService/DeleteTemplate", User, WholeTenant, templates::delete),
        rpc("TemplateService/GetImage", Viewer, WholeTenant, templates::get_image),
        rpc("TemplateService/GetTemplate", Viewer, WholeTenant, templates::get),
        rpc("TemplateService/ImportImage", User, WholeTenant, templates::import_image),
        rpc("TemplateService/ListTemplates", Viewer, WholeTenant, templates::list),
        rpc("TemplateService/PutTemplate", User, WholeTenant, templates::put),
        rpc("TenantService/CreateTenant", Admin, WholeTenant, tenants::create),
        rpc("TenantService/DeleteTenant", Admin, WholeTenant, tenants::delete),
        rpc("TenantService/GetTenant", Viewer, OneSandbox, tenants::get),
        rpc("TenantService/ListTenants", Admin, WholeTenant, tenants::list),
        rpc("TenantService/UpdateTenant", Admin, WholeTenant, tenants::update),
        rpc("TokenService/CreateToken", User, WholeTenant, tokens::create),
        rpc("TokenService/GetCaller", Viewer, OneSandbox, tokens::get_caller),
        rpc("TokenService/ListTokens", User, WholeTenant, tokens::list),
        rpc("TokenService/RevokeToken", User, WholeTenant, tokens::revoke),
        rpc(TAKE_BUILD, Admin, WholeTenant, builds::take_build),
        rpc(TAKE_RECIPE, Admin, WholeTenant, builds::take_recipe),
        rpc(WATCH_DELETIONS, Admin, WholeTenant, tenants::watch_deletions),
        reflection("v1"),
        reflection("v1alpha"),
        (METRICS.into(), Method { least_role: Admin, scope: WholeTenant, handler: metrics, types: [""; 2] }),
    ])
});

/// These need no token.
pub fn is_open(path: &str) -> bool {
    matches!(path, "/grpc.health.v1.Health/Check" | "/grpc.health.v1.Health/Watch")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use prost::Message;
    use sandtree_proto::v1;

    use super::*;

    fn public() -> impl Iterator<Item = (&'static str, &'static Method)> {
        METHODS.iter().filter_map(|(path, method)| Some((path.strip_prefix("/sandtree.v1.")?, method)))
    }

    #[test]
    fn the_table_has_every_method_of_the_protocol_once_with_its_types() {
        let spelt = |name: &str, is_stream| {
            (name.rsplit(['.', ':']).next().unwrap().trim_end_matches('>').to_owned(), is_stream)
        };
        let files = prost_types::FileDescriptorSet::decode(v1::DESCRIPTOR).unwrap().file;
        let mut declared = BTreeMap::new();
        for service in files.iter().flat_map(|file| &file.service) {
            for it in &service.method {
                let types =
                    [spelt(it.input_type(), it.client_streaming()), spelt(it.output_type(), it.server_streaming())];
                declared.insert(format!("{}/{}", service.name(), it.name()), types);
            }
        }
        let served =
            public().map(|(name, method)| (name.to_owned(), method.types.map(|name| spelt(name, name.ends_with('>')))));
        assert_eq!(served.collect::<BTreeMap<_, _>>(), declared);
    }

    #[test]
    fn a_viewer_can_call_only_what_reads() {
        for (name, _) in public().filter(|(_, method)| method.least_role == Viewer) {
            let verbs = ["/Get", "/List", "/Read", "/Stat", "/Wait", "/Watch", "/Download", "/Diff"];
            assert!(verbs.iter().any(|verb| name.contains(verb)), "{name}");
        }
    }
}
