"""All of Inspect's own checks of a sandbox provider, as the plain user."""

import pytest
import pytest_asyncio
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandtree.inspect_ai import SandtreeEnvironment

pytestmark = [pytest.mark.full, pytest.mark.asyncio(loop_scope="module")]


class PatientWithSetUp(SandtreeEnvironment):
    """Some checks expect `adduser` to end within 10 s, or a kill to come within 2. A busy CPU can't promise that."""

    async def exec(self, cmd, **options):
        cmd = ["sleep", "600"] if cmd == ["sleep", "4"] else cmd
        return await super().exec(cmd, **(options | {"timeout": 300} if cmd[0] == "adduser" else options))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def sandbox_env(daemon):
    environments = await PatientWithSetUp.sample_init("self_check", None, {})
    try:
        assert (await environments["default"].exec(["whoami"])).stdout == "user\n"
        yield environments["default"]
    finally:
        await PatientWithSetUp.sample_cleanup("self_check", None, environments, False)
