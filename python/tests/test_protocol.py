"""The SDK keeps up with the protocol. No daemon is needed."""

import ast
import dataclasses
import importlib
import math
import pickle
import pkgutil
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

import sandtree
from sandtree import _proto as pb
from sandtree import _status, _wire, errors, types
from sandtree._async.policies import network_policy
from sandtree._proto import rpc

MODULES = [importlib.import_module(f"{pb.__name__}.{module.name}") for module in pkgutil.iter_modules(pb.__path__)]
FILES = [m.DESCRIPTOR for m in MODULES if hasattr(m, "DESCRIPTOR") and m.DESCRIPTOR.package == "sandtree.v1"]
METHODS = [method for file in FILES for service in file.services_by_name.values() for method in service.methods]
ENUMS = {name: enum for file in FILES for name, enum in file.enum_types_by_name.items()}
# Dataclasses whose message has another name. Those with none extend another, or are the SDK's own.
MESSAGE_OF = {
    "AuditLog": "ListAuditEntriesResponse",
    "Caller": "GetCallerResponse",
    "CodeOutput": None,
    "CommandInfo": "Command",
    "DaemonInfo": "GetDaemonResponse",
    "Diff": "DiffSnapshotsResponse",
    "DiskUsage": "GetDiskUsageResponse",
    "Execution": "CellEnd",
    "Forward": None,
    "NewToken": None,
    "Preview": "CreatePreviewUrlResponse",
    "Result": "CodeResult",
    "RollbackResult": None,
    "RunResult": None,
    "SandboxInfo": "Sandbox",
    "Screenshot": "GetScreenshotResponse",
    "SearchNode": None,
    "SearchResult": None,
    "SnapshotVerification": "VerifySnapshotResponse",
    "StoreCheck": "CheckStoreResponse",
    "UndoResult": None,
}
# What the SDK adds to a message or an enum.
ADDED = {"Event": {"cursor": ""}, "EventKind": {"MISSED": None}, "SandboxStats": {"time": None}}
ADDED["Execution"] = {"stdout_excerpt": "", "stderr": "", "results": [], "command_id": ""}
ADDED["Screenshot"] = {"pointer": (0, 0)}
# Set through an attribute: by `Connection.pages`, by `Run`, by a cell, and by a build.
SET_LATER = {"page_size", "page_token", "StartCommandRequest.stdin", "CommandSpec.argv", "RunCodeRequest.offset"}
SET_LATER |= {"BuildSpec.image", "BuildSpec.local_image", "BuildSpec.dockerfile", "BuildSpec.ignore_rules"}
# Only the builder needs the first, and only the gateway the second.
UNUSED = {"DownloadFolderRequest.allow_file", "BuildSpec.steps"}
SHARED = ["_bridges.py", "_source.py", "_tunnel.py"]


def nodes(folder: str) -> list[ast.AST]:
    """With the modules that both clients share."""
    package = Path(sandtree.__file__).parent
    paths = [*(package / folder).glob("*.py"), *(package / name for name in SHARED)]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


@pytest.mark.parametrize("folder", ["_async", "_sync"])
def test_every_call_is_made_somewhere(folder):
    names = [
        node.attr for node in nodes(folder) if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "rpc"
    ]
    assert len(METHODS) > 40
    wanted = {f"/{method.containing_service.full_name}/{method.name}" for method in METHODS}
    assert {getattr(rpc, name).path for name in names if name.isupper()} == wanted


def test_every_field_of_every_request_is_set_somewhere():
    calls = [node for node in nodes("_async") if isinstance(node, ast.Call)]
    given = {f"{ast.unparse(call.func).removeprefix('pb.')}.{word.arg}" for call in calls for word in call.keywords}
    messages = [method.input_type for method in METHODS] + [pb.CommandSpec.DESCRIPTOR, pb.WriteFileHeader.DESCRIPTOR]
    messages += [pb.BuildSpec.DESCRIPTOR, pb.SourceReply.DESCRIPTOR, pb.SourceEntry.DESCRIPTOR]
    wanted = {f"{m.name}.{field.name}" for m in messages for field in m.fields if field.name not in SET_LATER}
    assert wanted - given - SET_LATER == UNUSED


def test_every_dataclass_has_all_of_its_messages_fields():
    for name, kind in vars(types).items():
        if dataclasses.is_dataclass(kind) and (message_name := MESSAGE_OF.get(name, name)):
            message = getattr(pb, message_name)
            added = ADDED.get(name, {})
            wanted = {*message.DESCRIPTOR.fields_by_name, *added} - {"next_page_token"}
            assert {field.name for field in dataclasses.fields(kind)} == wanted, name
            assert isinstance(_wire.decode(kind, message(), **added), kind)


def test_every_enum_has_all_of_its_values_and_every_reason_an_exception():
    for name, enum in ENUMS.items():
        values = {value.name.removeprefix(_wire.enum_prefix(name)) for value in enum.values}
        known = {"UNSPECIFIED", *_status.BY_REASON} if name == "ErrorReason" else set(getattr(types, name).__members__)
        assert known == {*values, *ADDED.get(name, ())}


def test_each_reason_blames_the_party_that_the_protocol_groups_it_under():
    for reason, kind in _status.BY_REASON.items():
        number = pb.ErrorReason.Value(f"ERROR_REASON_{reason}")
        party = errors.CallerError if number < 20 else errors.WorkloadError if number < 60 else errors.ServiceError
        assert issubclass(kind, party), reason


def test_every_public_class_is_exported():
    for path in (Path(errors.__file__), *Path(types.__file__).parent.glob("*.py")):
        assert set(re.findall(r"^class (\w+)", path.read_text(), re.M)) <= set(sandtree.__all__)


def test_errors_keep_their_kind_between_processes():
    for reason, kind in _status.BY_REASON.items():
        error = kind("why", reason, "CODE", {"errno": "30"})
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.reason) == (kind, "why", reason)
        assert not isinstance(copy, OSError) or copy.errno == 30


def test_values_from_a_newer_daemon_or_an_odd_guest_still_decode():
    info = _wire.decode(types.FileInfo, pb.FileInfo(kind=99, modify_time={"seconds": 2**62}))
    assert (info.kind, info.modify_time) == (types.FileKind.UNSPECIFIED, datetime.max.replace(tzinfo=UTC))


def test_a_template_survives_the_wire():
    defaults = types.Defaults(user="u", env={"A": "b"}, timeout=1.5)
    start = types.Start(argv=["serve"], ready_argv=["probe"], ready_timeout=2.5)
    template = types.Template(name="n", image_digests=["d"], size=types.Size(cpus=0.5), defaults=defaults, start=start)
    assert _wire.decode(types.Template, _wire.encode(pb.Template, template)) == template


def test_a_network_is_a_mode_a_list_or_a_whole_policy_and_a_bare_host_is_no_list():
    listed = pb.NetworkPolicy(mode="NETWORK_MODE_ALLOW_LIST", allow=["a.test"], secrets=["key"])
    whole = types.NetworkPolicy(mode=types.NetworkMode.ALLOW_LIST, allow=["a.test"], secrets=["other"])
    assert network_policy(None, None) is None
    assert network_policy("open", None) == pb.NetworkPolicy(mode="NETWORK_MODE_OPEN")
    assert network_policy(("a.test",), ["key"]) == network_policy(whole, ["key"]) == listed
    assert network_policy([], []) == network_policy(types.NetworkPolicy(), None) == network_policy("none", None)
    for network, secrets in (("a.test", None), (None, "key")):
        with pytest.raises(errors.InvalidArgumentError, match="list"):
            network_policy(network, secrets)


def test_side_effects_print_as_their_hosts():
    connections = [{"host": "a.test", "port": 443}, {"host": "2001:db8::1", "port": 80}]
    effects = _wire.decode(types.SideEffects, pb.SideEffects(connections=connections, truncated=True))
    assert effects and str(effects) == "a.test:443, [2001:db8::1]:80, and more"


def test_no_time_out_is_rounded_down_to_none_and_bad_ones_are_refused():
    assert _wire.duration(1e-12).ToNanoseconds() == 1
    assert _wire.duration(math.inf).ToNanoseconds() == 0
    for bad in (-1, math.nan, 1e30):
        with pytest.raises(errors.InvalidArgumentError, match="no duration"):
            _wire.duration(bad)
