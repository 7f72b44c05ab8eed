# Generated from proto/ by scripts/python-generate.sh. Do not edit.
from sandtree import _proto as pb
from sandtree._wire import Rpc

READ_FILE = Rpc("/sandtree.v1.FileService/ReadFile", pb.ReadFileRequest, pb.ReadFileResponse)
WRITE_FILE = Rpc("/sandtree.v1.FileService/WriteFile", pb.WriteFileRequest, pb.WriteFileResponse)
STAT_FILE = Rpc("/sandtree.v1.FileService/StatFile", pb.StatFileRequest, pb.StatFileResponse)
LIST_FOLDER = Rpc("/sandtree.v1.FileService/ListFolder", pb.ListFolderRequest, pb.ListFolderResponse)
MAKE_FOLDER = Rpc("/sandtree.v1.FileService/MakeFolder", pb.MakeFolderRequest, pb.MakeFolderResponse)
MOVE_FILE = Rpc("/sandtree.v1.FileService/MoveFile", pb.MoveFileRequest, pb.MoveFileResponse)
REMOVE_FILE = Rpc("/sandtree.v1.FileService/RemoveFile", pb.RemoveFileRequest, pb.RemoveFileResponse)
SET_FILE_ATTRIBUTES = Rpc(
    "/sandtree.v1.FileService/SetFileAttributes", pb.SetFileAttributesRequest, pb.SetFileAttributesResponse
)
DOWNLOAD_FOLDER = Rpc("/sandtree.v1.FileService/DownloadFolder", pb.DownloadFolderRequest, pb.DownloadFolderResponse)
UPLOAD_FOLDER = Rpc("/sandtree.v1.FileService/UploadFolder", pb.UploadFolderRequest, pb.UploadFolderResponse)
WATCH_FOLDER = Rpc("/sandtree.v1.FileService/WatchFolder", pb.WatchFolderRequest, pb.WatchFolderResponse)
PUT_SECRET = Rpc("/sandtree.v1.SecretService/PutSecret", pb.PutSecretRequest, pb.PutSecretResponse)
LIST_SECRETS = Rpc("/sandtree.v1.SecretService/ListSecrets", pb.ListSecretsRequest, pb.ListSecretsResponse)
DELETE_SECRET = Rpc("/sandtree.v1.SecretService/DeleteSecret", pb.DeleteSecretRequest, pb.DeleteSecretResponse)
IMPORT_IMAGE = Rpc("/sandtree.v1.TemplateService/ImportImage", pb.ImportImageRequest, pb.ImportImageResponse)
GET_IMAGE = Rpc("/sandtree.v1.TemplateService/GetImage", pb.GetImageRequest, pb.GetImageResponse)
PUT_TEMPLATE = Rpc("/sandtree.v1.TemplateService/PutTemplate", pb.PutTemplateRequest, pb.PutTemplateResponse)
GET_TEMPLATE = Rpc("/sandtree.v1.TemplateService/GetTemplate", pb.GetTemplateRequest, pb.GetTemplateResponse)
LIST_TEMPLATES = Rpc("/sandtree.v1.TemplateService/ListTemplates", pb.ListTemplatesRequest, pb.ListTemplatesResponse)
DELETE_TEMPLATE = Rpc(
    "/sandtree.v1.TemplateService/DeleteTemplate", pb.DeleteTemplateRequest, pb.DeleteTemplateResponse
)
BUILD_TEMPLATE = Rpc("/sandtree.v1.BuildService/BuildTemplate", pb.BuildTemplateRequest, pb.BuildTemplateResponse)
PREPARE_TEMPLATE = Rpc(
    "/sandtree.v1.BuildService/PrepareTemplate", pb.PrepareTemplateRequest, pb.PrepareTemplateResponse
)
RUN_COMMAND = Rpc("/sandtree.v1.CommandService/RunCommand", pb.RunCommandRequest, pb.RunCommandResponse)
START_COMMAND = Rpc("/sandtree.v1.CommandService/StartCommand", pb.StartCommandRequest, pb.StartCommandResponse)
GET_COMMAND = Rpc("/sandtree.v1.CommandService/GetCommand", pb.GetCommandRequest, pb.GetCommandResponse)
LIST_COMMANDS = Rpc("/sandtree.v1.CommandService/ListCommands", pb.ListCommandsRequest, pb.ListCommandsResponse)
WAIT_COMMAND = Rpc("/sandtree.v1.CommandService/WaitCommand", pb.WaitCommandRequest, pb.WaitCommandResponse)
READ_OUTPUT = Rpc("/sandtree.v1.CommandService/ReadOutput", pb.ReadOutputRequest, pb.ReadOutputResponse)
WRITE_INPUT = Rpc("/sandtree.v1.CommandService/WriteInput", pb.WriteInputRequest, pb.WriteInputResponse)
SIGNAL_COMMAND = Rpc("/sandtree.v1.CommandService/SignalCommand", pb.SignalCommandRequest, pb.SignalCommandResponse)
KILL_COMMAND = Rpc("/sandtree.v1.CommandService/KillCommand", pb.KillCommandRequest, pb.KillCommandResponse)
RESIZE_TERMINAL = Rpc("/sandtree.v1.CommandService/ResizeTerminal", pb.ResizeTerminalRequest, pb.ResizeTerminalResponse)
RUN_CODE = Rpc("/sandtree.v1.CodeService/RunCode", pb.RunCodeRequest, pb.RunCodeResponse)
CREATE_CONTEXT = Rpc("/sandtree.v1.CodeService/CreateContext", pb.CreateContextRequest, pb.CreateContextResponse)
LIST_CONTEXTS = Rpc("/sandtree.v1.CodeService/ListContexts", pb.ListContextsRequest, pb.ListContextsResponse)
RESTART_CONTEXT = Rpc("/sandtree.v1.CodeService/RestartContext", pb.RestartContextRequest, pb.RestartContextResponse)
DELETE_CONTEXT = Rpc("/sandtree.v1.CodeService/DeleteContext", pb.DeleteContextRequest, pb.DeleteContextResponse)
CREATE_SNAPSHOT = Rpc(
    "/sandtree.v1.SnapshotService/CreateSnapshot", pb.CreateSnapshotRequest, pb.CreateSnapshotResponse
)
GET_SNAPSHOT = Rpc("/sandtree.v1.SnapshotService/GetSnapshot", pb.GetSnapshotRequest, pb.GetSnapshotResponse)
LIST_SNAPSHOTS = Rpc("/sandtree.v1.SnapshotService/ListSnapshots", pb.ListSnapshotsRequest, pb.ListSnapshotsResponse)
DELETE_SNAPSHOT = Rpc(
    "/sandtree.v1.SnapshotService/DeleteSnapshot", pb.DeleteSnapshotRequest, pb.DeleteSnapshotResponse
)
EXPORT_SNAPSHOT = Rpc(
    "/sandtree.v1.SnapshotService/ExportSnapshot", pb.ExportSnapshotRequest, pb.ExportSnapshotResponse
)
IMPORT_SNAPSHOT = Rpc(
    "/sandtree.v1.SnapshotService/ImportSnapshot", pb.ImportSnapshotRequest, pb.ImportSnapshotResponse
)
GET_DAEMON = Rpc("/sandtree.v1.DaemonService/GetDaemon", pb.GetDaemonRequest, pb.GetDaemonResponse)
DRAIN = Rpc("/sandtree.v1.DaemonService/Drain", pb.DrainRequest, pb.DrainResponse)
VERIFY_SNAPSHOT = Rpc("/sandtree.v1.DaemonService/VerifySnapshot", pb.VerifySnapshotRequest, pb.VerifySnapshotResponse)
CHECK_STORE = Rpc("/sandtree.v1.DaemonService/CheckStore", pb.CheckStoreRequest, pb.CheckStoreResponse)
GET_DISK_USAGE = Rpc("/sandtree.v1.DaemonService/GetDiskUsage", pb.GetDiskUsageRequest, pb.GetDiskUsageResponse)
PRUNE = Rpc("/sandtree.v1.DaemonService/Prune", pb.PruneRequest, pb.PruneResponse)
GET_SCREENSHOT = Rpc("/sandtree.v1.DesktopService/GetScreenshot", pb.GetScreenshotRequest, pb.GetScreenshotResponse)
SEND_INPUT = Rpc("/sandtree.v1.DesktopService/SendInput", pb.SendInputRequest, pb.SendInputResponse)
DIFF_SNAPSHOTS = Rpc("/sandtree.v1.DiffService/DiffSnapshots", pb.DiffSnapshotsRequest, pb.DiffSnapshotsResponse)
GET_PATCH = Rpc("/sandtree.v1.DiffService/GetPatch", pb.GetPatchRequest, pb.GetPatchResponse)
CREATE_SANDBOX = Rpc("/sandtree.v1.SandboxService/CreateSandbox", pb.CreateSandboxRequest, pb.CreateSandboxResponse)
GET_SANDBOX = Rpc("/sandtree.v1.SandboxService/GetSandbox", pb.GetSandboxRequest, pb.GetSandboxResponse)
LIST_SANDBOXES = Rpc("/sandtree.v1.SandboxService/ListSandboxes", pb.ListSandboxesRequest, pb.ListSandboxesResponse)
UPDATE_SANDBOX = Rpc("/sandtree.v1.SandboxService/UpdateSandbox", pb.UpdateSandboxRequest, pb.UpdateSandboxResponse)
RENEW_SANDBOX = Rpc("/sandtree.v1.SandboxService/RenewSandbox", pb.RenewSandboxRequest, pb.RenewSandboxResponse)
DELETE_SANDBOX = Rpc("/sandtree.v1.SandboxService/DeleteSandbox", pb.DeleteSandboxRequest, pb.DeleteSandboxResponse)
ROLLBACK_SANDBOX = Rpc(
    "/sandtree.v1.SandboxService/RollbackSandbox", pb.RollbackSandboxRequest, pb.RollbackSandboxResponse
)
UNDO_COMMAND = Rpc("/sandtree.v1.SandboxService/UndoCommand", pb.UndoCommandRequest, pb.UndoCommandResponse)
FORK_SANDBOX = Rpc("/sandtree.v1.SandboxService/ForkSandbox", pb.ForkSandboxRequest, pb.ForkSandboxResponse)
PAUSE_SANDBOX = Rpc("/sandtree.v1.SandboxService/PauseSandbox", pb.PauseSandboxRequest, pb.PauseSandboxResponse)
RESUME_SANDBOX = Rpc("/sandtree.v1.SandboxService/ResumeSandbox", pb.ResumeSandboxRequest, pb.ResumeSandboxResponse)
READ_SANDBOX_LOG = Rpc(
    "/sandtree.v1.SandboxService/ReadSandboxLog", pb.ReadSandboxLogRequest, pb.ReadSandboxLogResponse
)
LIST_AUDIT_ENTRIES = Rpc(
    "/sandtree.v1.OperationsService/ListAuditEntries", pb.ListAuditEntriesRequest, pb.ListAuditEntriesResponse
)
WATCH_EVENTS = Rpc("/sandtree.v1.OperationsService/WatchEvents", pb.WatchEventsRequest, pb.WatchEventsResponse)
LIST_SANDBOX_STATS = Rpc(
    "/sandtree.v1.OperationsService/ListSandboxStats", pb.ListSandboxStatsRequest, pb.ListSandboxStatsResponse
)
LIST_USAGE = Rpc("/sandtree.v1.OperationsService/ListUsage", pb.ListUsageRequest, pb.ListUsageResponse)
LIST_PORTS = Rpc("/sandtree.v1.PortService/ListPorts", pb.ListPortsRequest, pb.ListPortsResponse)
TUNNEL = Rpc("/sandtree.v1.PortService/Tunnel", pb.TunnelRequest, pb.TunnelResponse)
OPEN_REVERSE_PORT = Rpc(
    "/sandtree.v1.PortService/OpenReversePort", pb.OpenReversePortRequest, pb.OpenReversePortResponse
)
CREATE_PREVIEW_URL = Rpc(
    "/sandtree.v1.PortService/CreatePreviewUrl", pb.CreatePreviewUrlRequest, pb.CreatePreviewUrlResponse
)
GET_TENANT = Rpc("/sandtree.v1.TenantService/GetTenant", pb.GetTenantRequest, pb.GetTenantResponse)
LIST_TENANTS = Rpc("/sandtree.v1.TenantService/ListTenants", pb.ListTenantsRequest, pb.ListTenantsResponse)
CREATE_TENANT = Rpc("/sandtree.v1.TenantService/CreateTenant", pb.CreateTenantRequest, pb.CreateTenantResponse)
UPDATE_TENANT = Rpc("/sandtree.v1.TenantService/UpdateTenant", pb.UpdateTenantRequest, pb.UpdateTenantResponse)
DELETE_TENANT = Rpc("/sandtree.v1.TenantService/DeleteTenant", pb.DeleteTenantRequest, pb.DeleteTenantResponse)
CREATE_TOKEN = Rpc("/sandtree.v1.TokenService/CreateToken", pb.CreateTokenRequest, pb.CreateTokenResponse)
LIST_TOKENS = Rpc("/sandtree.v1.TokenService/ListTokens", pb.ListTokensRequest, pb.ListTokensResponse)
REVOKE_TOKEN = Rpc("/sandtree.v1.TokenService/RevokeToken", pb.RevokeTokenRequest, pb.RevokeTokenResponse)
GET_CALLER = Rpc("/sandtree.v1.TokenService/GetCaller", pb.GetCallerRequest, pb.GetCallerResponse)
