import pytest
from services import Gateway, new_token

from sandtree import Client


@pytest.fixture(scope="session")
def gateway(daemon, tmp_path_factory):
    gateway = Gateway(tmp_path_factory.mktemp("gateway"))
    yield gateway
    gateway.stop()


@pytest.fixture(scope="session")
def key(daemon):
    return new_token()


@pytest.fixture(scope="session")
def tenant(key):
    """The gateway's tenant, through the SDK. What is left in it is removed."""
    with Client(token=key) as tenant:
        yield tenant
        for sandbox in tenant.sandboxes():
            tenant.sandbox(sandbox.id).destroy(missing_ok=True)
        for snapshot in tenant.snapshots():
            if snapshot.sandbox_id:
                tenant.delete_snapshot(snapshot, missing_ok=True)


@pytest.fixture(scope="session")
def e2b_env(gateway, key, tenant):
    """The clients dial from native code, so these variables are all that keeps them on loopback."""
    env = {"E2B_API_URL": gateway.url, "E2B_SANDBOX_URL": gateway.url, "E2B_API_KEY": key, "E2B_DOMAIN": "localhost"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        yield env
