"""What the gateway keeps for a tenant goes with that tenant."""

import httpx
import pytest
from services import files_with, new_token, tenant_call
from support import eventually


def caller(gateway, key):
    return httpx.Client(base_url=gateway.url, headers={"X-API-Key": key}, timeout=600, trust_env=False)


def upload(http, text):
    url = http.get("/templates/own/files/hash").raise_for_status().json()["url"]
    http.put(url, content=text).raise_for_status()


@pytest.mark.parametrize("is_down", [False, True], ids=["front_up", "front_down"])
def test_a_deleted_tenant_leaves_nothing_on_the_disk_or_for_the_next_of_its_name(gateway, key, tenant, unique, is_down):
    folder, sandboxes = gateway.home / "gateway", []
    own, others = f"own {unique}", f"another's {unique}"
    for token, text in [(key, others), (new_token(tenant=unique), own)]:
        with caller(gateway, token) as http:
            upload(http, text)
            new = {"templateID": "base", "timeout": 3600}
            sandboxes.append(http.post("/sandboxes", json=new).raise_for_status().json()["sandboxID"])
    with caller(gateway, token) as http:
        build = http.post("/v3/templates", json={"name": "own"}).raise_for_status().json()["buildID"]
        run = {"language": "bash", "code": "sleep 600"}
        # So that it needs no VM.
        tenant_call("UpdateTenant", unique, quota={"sandboxes": 1})
        execution = http.post("/api/v1/execute/run", json=run).raise_for_status().json()["execution_id"]
        records = [f"/templates/own/builds/{build}/status", f"/api/v1/execute/status/{execution}"]
        assert [http.get(path).status_code for path in records] == [200, 200]
    assert files_with(own, folder) and files_with(sandboxes[1], folder)

    if is_down:
        gateway.stop()
    tenant_call("DeleteTenant", unique)
    token = new_token(tenant=unique)
    if is_down:
        gateway.start()

    with caller(gateway, token) as http:
        assert [http.get(path).status_code for path in records] == [404, 404]
    eventually(lambda: not files_with(own, folder) and not files_with(sandboxes[1], folder))
    # No upload outlasts a restart.
    assert files_with(sandboxes[0], folder) and (is_down or files_with(others, folder))
    tenant.sandbox(sandboxes[0]).destroy()
