"""The E2B API and Compose ask for an open network by default, and get only what the tenant's ceiling allows."""

import e2b
import pytest
from homes import Home, new_home
from images import oci_layout, write
from services import PROGRAM

from sandtree.inspect_ai import SandtreeEnvironment

pytestmark = [pytest.mark.full, pytest.mark.slowest, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def home():
    with new_home("[daemon.quota]\nnetwork = 'a.test:443'\n") as folder:
        home = Home(folder, PROGRAM)
        with home.running():
            yield home


def policy_of(sandbox):
    network = sandbox.info().network
    return network.mode, list(network.allow)


def test_an_e2b_sandbox_gets_the_ceiling_and_cannot_be_opened_past_it(home, monkeypatch):
    home.set_e2b_env(monkeypatch)
    with e2b.Sandbox.create("base", request_timeout=300) as sandbox, home.client() as client:
        ours = client.sandbox(sandbox.sandbox_id)
        assert policy_of(ours) == ("allow_list", ["a.test:443"])
        with pytest.raises(e2b.SandboxException, match=r"can't reach b\.test"):
            sandbox.update_network({"allow_out": ["b.test"], "deny_out": [e2b.ALL_TRAFFIC]})
        sandbox.update_network({"allow_internet_access": True})
        assert policy_of(ours) == ("allow_list", ["a.test:443"])


async def test_a_compose_service_gets_the_ceiling(home, monkeypatch, tmp_path):
    monkeypatch.setenv("SANDTREE_HOME", str(home.folder))
    service = f"image: '{oci_layout(tmp_path / 'layout')}', working_dir: /tmp, command: sleep 9999, mem_limit: 128m"
    write(tmp_path, {"compose.yaml": f"services: {{default: {{{service}}}}}"})
    compose = str(tmp_path / "compose.yaml")
    environments = await SandtreeEnvironment.sample_init("ceiling", compose, {})
    try:
        with home.client() as client:
            ours = client.sandbox(environments["default"].sandbox.id)
            assert policy_of(ours) == ("allow_list", ["a.test:443"])
    finally:
        await SandtreeEnvironment.sample_cleanup("ceiling", compose, environments, False)
