"""All of LangChain's own tests of a sandbox back end, as the plain user."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandtree.deepagents import SandtreeBackend

pytestmark = pytest.mark.full


class TestBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, client):
        with client.create() as box:
            assert box.run(["whoami"]).stdout == "user\n"
            yield SandtreeBackend(box)
