"""All of Inspect's own checks of a sandbox provider, as the plain user."""

import pytest
import pytest_asyncio
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandtree.inspect_ai import SandtreeEnvironment

pytestmark = [pytest.mark.full, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def sandbox_env():
    environments = await SandtreeEnvironment.sample_init("self_check", None, {})
    try:
        assert (await environments["default"].exec(["whoami"])).stdout == "user\n"
        yield environments["default"]
    finally:
        await SandtreeEnvironment.sample_cleanup("self_check", None, environments, False)
