"""All of LangChain's own tests of a sandbox back end, as the plain user."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandtree.deepagents import SandtreeBackend

pytestmark = pytest.mark.full

# Where langchain-tests 1.1.9 contradicts code that every back end inherits from deepagents 0.7.32.
ABSOLUTE = "BaseSandbox.glob returns absolute paths, which its deny rules rely on"
CONTRADICTED = {
    "test_glob": ABSOLUTE,
    "test_glob_basic_pattern": ABSOLUTE,
    "test_glob_hidden_files_explicitly": ABSOLUTE,
    "test_glob_with_character_class": ABSOLUTE,
    "test_glob_with_question_mark": ABSOLUTE,
    "test_glob_with_directories": "BaseSandbox.glob returns only files",
    "test_write_existing_file_fails": "BaseSandbox.write overwrites, and says so",
}


@pytest.fixture(autouse=True)
def expect_contradictions(request):
    """They still run, and one that starts to pass fails the suite."""
    if reason := CONTRADICTED.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


class TestBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, client):
        with client.create() as box:
            assert box.run(["whoami"]).stdout == "user\n"
            yield SandtreeBackend(box)
