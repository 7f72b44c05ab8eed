//! Who may call what. A method that is not here can't be called.

use std::{collections::HashMap, sync::LazyLock};

use Scope::*;

use crate::access::Role::{self, *};

pub const METRICS: &str = "/metrics";
pub const TAKE_BUILD: &str = "/sandtree.builder.v1.BuilderService/TakeBuild";
pub const TAKE_RECIPE: &str = "/sandtree.builder.v1.BuilderService/TakeRecipe";
pub const REVOKE_TOKEN: &str = "/sandtree.v1.TokenService/RevokeToken";

/// Whether a token that is limited to one sandbox may call it. Its handler then keeps the call to that sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    OneSandbox,
    WholeTenant,
}

/// Each with its least role.
const TABLE: &[(&str, Role, Scope)] = &[
    ("BuildService/BuildTemplate", User, WholeTenant),
    ("BuildService/PrepareTemplate", User, WholeTenant),
    ("CodeService/CreateContext", User, OneSandbox),
    ("CodeService/DeleteContext", User, OneSandbox),
    ("CodeService/ListContexts", Viewer, OneSandbox),
    ("CodeService/RestartContext", User, OneSandbox),
    ("CodeService/RunCode", User, OneSandbox),
    ("CommandService/GetCommand", Viewer, OneSandbox),
    ("CommandService/KillCommand", User, OneSandbox),
    ("CommandService/ListCommands", Viewer, OneSandbox),
    ("CommandService/ReadOutput", Viewer, OneSandbox),
    ("CommandService/ResizeTerminal", User, OneSandbox),
    ("CommandService/RunCommand", User, OneSandbox),
    ("CommandService/SignalCommand", User, OneSandbox),
    ("CommandService/StartCommand", User, OneSandbox),
    ("CommandService/WaitCommand", Viewer, OneSandbox),
    ("CommandService/WriteInput", User, OneSandbox),
    ("DaemonService/CheckStore", Admin, WholeTenant),
    ("DaemonService/Drain", Admin, WholeTenant),
    ("DaemonService/GetDaemon", Viewer, OneSandbox),
    ("DaemonService/VerifySnapshot", Admin, WholeTenant),
    ("DesktopService/GetScreenshot", Viewer, OneSandbox),
    ("DesktopService/SendInput", User, OneSandbox),
    ("DiffService/DiffSnapshots", Viewer, OneSandbox),
    ("DiffService/GetPatch", Viewer, OneSandbox),
    ("FileService/DownloadFolder", Viewer, OneSandbox),
    ("FileService/ListFolder", Viewer, OneSandbox),
    ("FileService/MakeFolder", User, OneSandbox),
    ("FileService/MoveFile", User, OneSandbox),
    ("FileService/ReadFile", Viewer, OneSandbox),
    ("FileService/RemoveFile", User, OneSandbox),
    ("FileService/SetFileAttributes", User, OneSandbox),
    ("FileService/StatFile", Viewer, OneSandbox),
    ("FileService/UploadFolder", User, OneSandbox),
    ("FileService/WatchFolder", Viewer, OneSandbox),
    ("FileService/WriteFile", User, OneSandbox),
    ("OperationsService/ListAuditEntries", Viewer, OneSandbox),
    ("OperationsService/ListSandboxStats", Viewer, OneSandbox),
    ("OperationsService/ListUsage", Viewer, WholeTenant),
    ("OperationsService/WatchEvents", Viewer, OneSandbox),
    ("PortService/CreatePreviewUrl", User, OneSandbox),
    ("PortService/ListPorts", Viewer, OneSandbox),
    ("PortService/OpenReversePort", User, OneSandbox),
    ("PortService/Tunnel", User, OneSandbox),
    ("SandboxService/CreateSandbox", User, WholeTenant),
    ("SandboxService/DeleteSandbox", User, OneSandbox),
    ("SandboxService/ForkSandbox", User, WholeTenant),
    ("SandboxService/GetSandbox", Viewer, OneSandbox),
    ("SandboxService/ListSandboxes", Viewer, OneSandbox),
    ("SandboxService/PauseSandbox", User, OneSandbox),
    ("SandboxService/ReadSandboxLog", Viewer, OneSandbox),
    ("SandboxService/RenewSandbox", User, OneSandbox),
    ("SandboxService/ResumeSandbox", User, OneSandbox),
    ("SandboxService/RollbackSandbox", User, OneSandbox),
    ("SandboxService/UndoCommand", User, OneSandbox),
    // It sets the network policy, which could hand the sandbox any of the tenant's secrets.
    ("SandboxService/UpdateSandbox", User, WholeTenant),
    ("SecretService/DeleteSecret", User, WholeTenant),
    ("SecretService/ListSecrets", Viewer, WholeTenant),
    ("SecretService/PutSecret", User, WholeTenant),
    ("SnapshotService/CreateSnapshot", User, OneSandbox),
    ("SnapshotService/DeleteSnapshot", User, OneSandbox),
    ("SnapshotService/ExportSnapshot", User, WholeTenant),
    ("SnapshotService/GetSnapshot", Viewer, OneSandbox),
    ("SnapshotService/ImportSnapshot", User, WholeTenant),
    ("SnapshotService/ListSnapshots", Viewer, OneSandbox),
    ("TemplateService/DeleteTemplate", User, WholeTenant),
    ("TemplateService/GetImage", Viewer, WholeTenant),
    ("TemplateService/GetTemplate", Viewer, WholeTenant),
    ("TemplateService/ImportImage", User, WholeTenant),
    ("TemplateService/ListTemplates", Viewer, WholeTenant),
    ("TemplateService/PutTemplate", User, WholeTenant),
    ("TokenService/CreateToken", User, WholeTenant),
    ("TokenService/GetCaller", Viewer, OneSandbox),
    ("TokenService/ListTokens", User, WholeTenant),
    ("TokenService/RevokeToken", User, WholeTenant),
];

const OTHERS: &[(&str, Role, Scope)] = &[
    ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Viewer, OneSandbox),
    ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Viewer, OneSandbox),
    (METRICS, Admin, WholeTenant),
    (TAKE_BUILD, Admin, WholeTenant),
    (TAKE_RECIPE, Admin, WholeTenant),
];

static BY_PATH: LazyLock<HashMap<String, (Role, Scope)>> = LazyLock::new(|| {
    let ours = TABLE.iter().map(|&(name, role, scope)| (format!("/sandtree.v1.{name}"), (role, scope)));
    ours.chain(OTHERS.iter().map(|&(path, role, scope)| (path.into(), (role, scope)))).collect()
});

pub fn rule(path: &str) -> Option<(Role, Scope)> {
    BY_PATH.get(path).copied()
}

/// These need no token.
pub fn is_open(path: &str) -> bool {
    matches!(path, "/grpc.health.v1.Health/Check" | "/grpc.health.v1.Health/Watch")
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn the_table_has_every_method_of_the_protocol_once() {
        let files = prost_types::FileDescriptorSet::decode(sandtree_proto::v1::DESCRIPTOR).unwrap().file;
        let mut methods: Vec<_> = (files.iter().flat_map(|file| &file.service))
            .flat_map(|service| service.method.iter().map(|method| format!("{}/{}", service.name(), method.name())))
            .collect();
        methods.sort();
        assert_eq!(TABLE.iter().map(|row| row.0).collect::<Vec<_>>(), methods);
    }

    #[test]
    fn a_viewer_can_call_only_what_reads() {
        for (name, ..) in TABLE.iter().filter(|row| row.1 == Viewer) {
            let verbs = ["/Get", "/List", "/Read", "/Stat", "/Wait", "/Watch", "/Download", "/Diff"];
            assert!(verbs.iter().any(|verb| name.contains(verb)), "{name}");
        }
    }
}
