"""Arrakis's own client, unmodified."""

import pytest
import requests
from py_arrakis import SandboxManager
from support import eventually


def test_the_backtracking_flow_runs_and_touches_only_its_own_vms(gateway, tenant):
    manager, bystander = SandboxManager(gateway.arrakis_url), tenant.create()
    vm = manager.start_sandbox("my vm")
    vm.upload_files([{"path": "notes/a.txt", "content": "é"}])
    vm.run_cmd("sleep 1000", blocking=False)
    assert vm.snapshot("step: 1") == "step: 1"
    assert vm.run_cmd("echo out; rm -r notes; pkill sleep; echo err >&2; exit 3") == {
        "output": "out\nerr\n",
        "error": "exit status 3",
    }
    for repeat in (lambda: manager.start_sandbox("my vm"), lambda: vm.snapshot("step: 1")):
        with pytest.raises(requests.HTTPError, match="409"):
            repeat()
    vm.destroy()

    vm = manager.restore("my vm", "step: 1")
    found, missing = vm.download_files(["notes/a.txt", "none"])
    assert (found, "none" in missing["error"]) == ({"path": "notes/a.txt", "content": "é"}, True)
    eventually(lambda: vm.run_cmd("pgrep -cx sleep")["output"] == "1\n")
    vm.update_state("paused")
    assert vm.info()["status"] == "PAUSED"
    assert manager.start_sandbox("my vm").info()["status"] == "RUNNING"

    assert [each.name for each in manager.list_all()] == ["my vm"]
    manager.destroy_all()
    assert (manager.list_all(), bystander.run("echo alive").stdout) == ([], "alive\n")
    bystander.destroy()


@pytest.mark.full
@pytest.mark.vm
def test_a_vm_that_has_crashed_is_not_resumed_but_starts_again_on_its_files(gateway):
    manager = SandboxManager(gateway.arrakis_url)
    vm = manager.start_sandbox("crashing")
    with pytest.raises(requests.HTTPError):
        vm.run_cmd("echo kept >note; sync; echo b | sudo tee /proc/sysrq-trigger")
    refusal = requests.patch(f"{gateway.arrakis_url}/v1/vms/crashing", json={"status": "resume"}, timeout=60)
    assert (refusal.status_code, "has crashed" in refusal.text, vm.info()["status"]) == (409, True, "STOPPED")
    assert manager.start_sandbox("crashing").run_cmd("cat note")["output"] == "kept\n"
    vm.destroy()


@pytest.mark.parametrize(
    ("method", "path", "options", "status"),
    [
        ("GET", "/v1/vms/absent", {}, 404),
        ("GET", "/v1/other", {}, 404),
        ("PUT", "/v1/vms", {}, 405),
        ("POST", "/v1/vms", {"json": {"vmName": 1}}, 400),
        ("POST", "/v1/vms", {"json": {}}, 400),
        ("POST", "/v1/vms", {"json": {"vmName": "a", "snapshotId": "absent"}}, 404),
        ("POST", "/v1/vms", {"json": {"vmName": "a", "kernel": "/vmlinux"}}, 501),
        ("POST", "/v1/vms", {"json": {"vmName": "a", "snapshot_id": "absent"}}, 400),
        ("POST", "/v1/vms", {"json": [0] * 50_001}, 413),
        ("DELETE", "/v1/vms?name=a", {}, 400),
        ("GET", "/v1/vms", {"headers": {"Origin": "https://page.test"}}, 403),
        ("GET", "/v1/vms", {"headers": {"Host": "rebound.test"}}, 403),
    ],
)
def test_every_refusal_has_a_json_body(gateway, method, path, options, status):
    answer = requests.request(method, gateway.arrakis_url + path, timeout=60, **options)
    assert (answer.status_code, bool(answer.json()["error"]["message"])) == (status, True)
