import os
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import closing

import pytest
from loopback import DIALLED
from stand_in import StandIn
from support import Relay

from sandtree import AsyncClient, AsyncSandbox, Client, Sandbox

# Whatever the developer's shell says, the tests talk to the daemon in SANDTREE_HOME and the frameworks to nobody.
CLIENT_SETTINGS = [f"SANDTREE_{name}" for name in ("URL", "TOKEN", "TENANT", "CA_FILE", "ALLOW_CLEARTEXT")]
CLIENT_SETTINGS.append("SANDTREE_REGISTRY_AUTH")
for name in list(os.environ):
    if name in CLIENT_SETTINGS or name.startswith(("LANGSMITH_", "LANGCHAIN_", "INSPECT_", "OTEL_")):
        del os.environ[name]
os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_ENDPOINT="http://127.0.0.1:9", OTEL_SDK_DISABLED="true")
# For the emulated hosts that tests start themselves.
os.environ["SANDTREE_EMULATED_OFFLINE"] = "1"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--no-daemon", action="store_true", help="run the tests that need no daemon, and not the others")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--no-daemon"):
        # Left unset, it would lead a test that does need a daemon to the developer's own, and that test would pass.
        os.environ["SANDTREE_HOME"] = "/nonexistent/this-test-needs-the-fixture-daemon"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    with_daemon = [item for item in items if "daemon" in item.fixturenames]
    without = [item for item in items if "daemon" not in item.fixturenames]
    items[:], others = (without, with_daemon) if config.getoption("--no-daemon") else (with_daemon, without)
    if os.environ.get("SANDTREE_TEST_HOST", "").endswith("container"):
        others += [item for item in items if item.get_closest_marker("vm")]
        items[:] = [item for item in items if not item.get_closest_marker("vm")]
    config.hook.pytest_deselected(items=others)


@pytest.fixture(scope="session")
def daemon() -> None:
    """A test that uses this, if only through another fixture, runs with a daemon. Any other runs with --no-daemon."""
    assert "SANDTREE_HOME" in os.environ, "run the tests with: scripts/with-host.sh scripts/python-test.sh"


@pytest.fixture(autouse=True)
def nothing_dials_out() -> Iterator[None]:
    yield
    hosts, DIALLED[:] = list(DIALLED), []
    assert hosts == []


@pytest.fixture(scope="session")
def client(daemon: None) -> Iterator[Client]:
    with Client() as client:
        yield client


@pytest.fixture(scope="module")
def box(client: Client) -> Iterator[Sandbox]:
    """Shared, since a sandbox costs more than most tests. One that breaks fails only its own module."""
    with client.create() as box:
        yield box


@pytest.fixture
async def abox(box: Sandbox) -> AsyncIterator[AsyncSandbox]:
    async with AsyncClient() as client:
        yield client.sandbox(box.id)


@pytest.fixture
def unique() -> str:
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def labels(client: Client, unique: str) -> Iterator[dict[str, str]]:
    """Whatever has them is removed after the test."""
    labels = {"test": unique}
    yield labels
    for sandbox in client.sandboxes(labels=labels):
        client.sandbox(sandbox.id).destroy(missing_ok=True)
    for snapshot in client.snapshots(labels=labels):
        client.delete_snapshot(snapshot, missing_ok=True)


@pytest.fixture
def relay(client: Client) -> Iterator[Relay]:
    with Relay(client.url) as relay:
        yield relay


@pytest.fixture
def stand_in() -> Iterator[StandIn]:
    with closing(StandIn()) as server:
        yield server
