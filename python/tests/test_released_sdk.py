"""Programs that were written for the release work with today's daemon.

The release's own tests run them, so a change to today's examples or tests can't change what is expected.
"""

import pytest
import released

pytestmark = pytest.mark.usefixtures("daemon")

QUICK = [
    f"tests/test_examples.py::test_an_example_does_what_it_says[{name}]"
    for name in ("best_of_n.py", "grpcurl.sh", "preview.py", "try_and_undo.py")
]
# Those that reach the daemon, and import nothing private from the SDK.
DOCUMENTED = [
    "code",
    "commands",
    "connection",
    "files",
    "lifetimes",
    "ports",
    "sandboxes",
    "search",
    "templates",
    "tenants",
    "tree",
]
LEFT_OUT = [
    # It mounts a tmpfs, which only a VM may.
    "tests/test_files.py::test_file_errors_are_the_built_in_ones_and_the_workloads",
    # It makes a tenant by naming it. The changelog has the upgrade step.
    "tests/test_tenants.py::test_a_tenants_sandbox_keeps_its_policy_through_a_rollback_and_is_on_record",
]


@pytest.fixture(scope="module", autouse=True)
def extracted():
    released.extract()


def assert_passes(tmp_path, *selection):
    """Pytest also fails if nothing is selected."""
    plugins = ["-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    released.run_module("pytest", *plugins, "--basetemp", tmp_path, *selection, cwd=released.RELEASED / "python")


def test_the_released_examples_do_what_they_say(tmp_path):
    assert_passes(tmp_path, *QUICK)


@pytest.mark.full
@pytest.mark.slowest
@pytest.mark.timeout(1800)
def test_the_slower_released_examples_and_the_manuals_sample_do_what_they_say(tmp_path):
    assert_passes(tmp_path, "tests/test_examples.py", *(f"--deselect={test}" for test in QUICK))


@pytest.mark.full
@pytest.mark.slowest
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("topic", DOCUMENTED)
def test_the_released_sdk_passes_its_own_quick_tests(topic, tmp_path):
    assert_passes(tmp_path, f"tests/test_{topic}.py", "-m", "not full", *(f"--deselect={test}" for test in LEFT_OUT))
