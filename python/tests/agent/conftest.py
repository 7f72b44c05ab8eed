import time

import pytest
from jobs import Jobs
from scripted_model import ScriptedModel
from services import Service, new_token
from support import eventually

from sandtree import Client

CONFIG = """
[agent]
at_once = 1

[agent.roles.painter]
prompt = "You paint."
tools = ["desktop", "run_code"]

[[agent.models]]
name = "main"
api = "anthropic"
url = "{url}"
key_file = "key"
price = {{ input = 1000, cache_read = 100, output = 1000 }}

[[agent.models]]
name = "writer"
url = "{url}/v1"
roles = ["documenter", "painter"]
"""


@pytest.fixture
def within_one_day():
    """Tokens are counted by the day, in UTC, so this waits for a midnight that is near."""
    if (left := -time.time() % 86400) < 180:
        time.sleep(left + 1)


@pytest.fixture(scope="session")
def model_server():
    with ScriptedModel() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def agent(daemon, tmp_path_factory, model_server):
    home = tmp_path_factory.mktemp("agent")
    (home / "key").write_text("sk-scripted\n")
    agent = Service("agent", home, CONFIG.format(url=model_server.url))
    yield agent
    agent.stop()


@pytest.fixture(scope="session")
def token(daemon):
    return new_token(tenant="coders")


@pytest.fixture(scope="session")
def tenant(token):
    with Client(token=token) as tenant:
        yield tenant


@pytest.fixture
def model(model_server, tenant):
    """After each test, no job has left anything."""
    model_server.asked, model_server.failures = [], []
    yield model_server
    assert not model_server.failures, model_server.failures[0]
    assert (tenant.sandboxes(), [each for each in tenant.tokens() if "job-" in each.description]) == ([], [])
    eventually(lambda: not [snapshot for snapshot in tenant.snapshots() if "sandtree.job" in snapshot.labels])


@pytest.fixture
def jobs(agent, token, model):
    with Jobs(agent.url, token) as jobs:
        yield jobs
