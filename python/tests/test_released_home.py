"""What the released programs stored opens whole in today's. `released_home.py` stores most of it."""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import e2b
import httpx
import pytest
import released
from homes import Home, new_home
from jobs import FIX, Jobs
from released_home import (
    API,
    COMMIT,
    DATA,
    SECRET,
    TENANT,
    add,
    create_once,
    headers_that_arrive,
    make_certificates,
    plain,
    records,
)
from scripted_model import ScriptedModel, shell
from services import PROGRAM

from sandtree import AuthenticationError, NotFoundError, PermissionDeniedError, SandboxState

# The first test builds the released programs.
pytestmark = [pytest.mark.full, pytest.mark.slowest, pytest.mark.timeout(7200)]

RECIPES = ("base", "python")
CONFIG = """
[gateway.e2b]
network = "none"

[[agent.models]]
name = "scripted"
url = "{model}/v1"

[daemon.quota.tenants.acme]
sandboxes = 17

[daemon.network]
allow_ranges = ["127.0.0.1/32"]
trusted_certificates = "authority.pem"
"""


def assert_kept(old, new, where="it"):
    """They are equal, but that a later version may add fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        assert old.keys() <= new.keys(), where
        for key in old:
            assert_kept(old[key], new[key], f"{where}.{key}")
    elif isinstance(old, list) and isinstance(new, list):
        assert len(old) == len(new), where
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_kept(*pair, f"{where}[{index}]")
    else:
        assert old == new, where


def without_recipe_images(listings):
    """Leaves out what an upgrade replaces on purpose."""
    listings = copy.deepcopy(listings)
    for name in listings["templates"].keys() & RECIPES:
        for field in ("image_digests", "warm_script", "create_time"):
            del listings["templates"][name][field]
    # A replaced template's own snapshot leaves the tree, and a parent that the caller can't see is no longer named.
    for snapshot in listings["snapshots"].values():
        if snapshot["parent_id"] and snapshot["parent_id"] not in listings["snapshots"]:
            del snapshot["parent_id"]
    return listings


def get(url):
    return httpx.get(url, timeout=300, trust_env=False).raise_for_status().text


def agent_of(home):
    exports = home.exports("agent")
    return Jobs(exports["SANDTREE_AGENT_URL"], exports["SANDTREE_AGENT_TOKEN"])


def read_job(home, id):
    with agent_of(home) as jobs:
        job = jobs.finish(id)
        files = {name: jobs.get(job[name]).raise_for_status().content for name in ("patch", "report", "result")}
        return {"status": job, "files": files, "listed": jobs.get("/jobs").raise_for_status().json()["jobs"]}


def store_job(home, model):
    model.follow(shell(FIX), "Sorted.")
    with agent_of(home) as jobs:
        job = read_job(home, jobs.schedule())
    assert (job["status"]["passed"], model.failures) == (True, [])
    return job


def store_signed_url(home):
    with pytest.MonkeyPatch.context() as patch:
        home.set_e2b_env(patch)
        patch.setenv("E2B_API_KEY", home.cli("tokens", "create", "--tenant", "e2b"))
        sandbox = e2b.Sandbox.create("base", timeout=3600, request_timeout=300)
        sandbox.files.write("/tmp/signed", "through the gateway", request_timeout=300)
        return sandbox.download_url("/tmp/signed", use_signature_expiration=3600)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A home that the released programs have filled and stopped."""
    assert shutil.which(PROGRAM), f"there is no program {PROGRAM}; run `cargo build`, or set SANDTREE_BIN"
    released.extract("--build")
    folder = tmp_path_factory.mktemp("stored")
    with ScriptedModel() as model, new_home(CONFIG.format(model=model.url)) as path:
        make_certificates(path)
        home = Home(path, released.PROGRAM)
        with home.running():
            home.cli("up", "--recipe", "python")
            job, signed_url = store_job(home, model), store_signed_url(home)
            released.run_module("released_home", path, folder, cwd=Path(__file__).parent, env=home.env)
            home.cli("down")
        model.shutdown()
        made = json.loads((folder / "stored.json").read_text())
        yield SimpleNamespace(home=path, folder=folder, job=job, signed_url=signed_url, **made)


def assert_has_the_files_of_left(files):
    assert (files.read("note"), files.read("data"), files.read("inherited")) == (b"left\n", DATA, DATA[::-1])
    listed = {file.name: file for file in files.list(".")}
    assert (listed["data"].mode, listed["data"].uid, listed["link"].link_target) == (0o640, 1234, "data")
    assert files.read("/built") == b"by a step\n"


def assert_runs_as_built(box):
    printed = box.run("echo $(whoami) $PWD $FROM; cat /built /proc/$(cat ready)/cmdline").stdout
    assert printed == "app /tmp dockerfile\nby a step\nsleep\x00999999\x00"


class TestAfterAnUpgrade:
    @pytest.fixture(scope="class")
    @classmethod
    def home(cls, stored):
        home = Home(stored.home, PROGRAM)
        with home.running():
            yield home

    @pytest.fixture(scope="class")
    @classmethod
    def operator(cls, home):
        with home.client() as client:
            yield client

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def found(cls, home, operator):
        """Read before any test changes something."""
        with home.client(tenant=TENANT) as tenant:
            usage, disk = plain(tenant.usage()), operator.disk_usage()
            return SimpleNamespace(operator=records(operator), tenant=records(tenant), usage=usage, disk=disk)

    @pytest.mark.parametrize("whose", ["operator", "tenant"])
    def test_every_listing_is_as_it_was(self, stored, found, whose):
        before, after = stored.records[whose], getattr(found, whose)
        assert_kept(without_recipe_images(before), after, whose)
        for listing in ("templates", "snapshots", "sandboxes", "tokens"):
            assert before[listing] and list(before[listing]) == list(after[listing]), listing

    @pytest.mark.parametrize("name", RECIPES)
    def test_a_recipes_template_has_a_new_image(self, stored, found, name):
        before, after = stored.records["operator"]["templates"][name], found.operator["templates"][name]
        assert after["image_digests"] and after["image_digests"] != before["image_digests"]

    def test_the_tree_has_its_names_labels_and_history(self, operator):
        first, left, right = map(operator.snapshot, ("first", "left", "right"))
        assert (left.parent_id, right.parent_id) == (first.id, first.id)
        assert (first.labels, left.labels) == ({"holds": "tree", "stage": "é 1"}, {"holds": "tree", "side": "left"})
        assert first.git_commit == COMMIT and "ln -s data link" in first.commands[-1]
        assert [snapshot.id for snapshot in operator.snapshots(labels={"side": "right"})] == [right.id]
        with pytest.raises(NotFoundError):
            operator.snapshot("deleted")

    def test_a_paused_sandbox_goes_on_and_then_forks_and_rolls_back(self, stored, operator):
        box = operator.sandbox(stored.tree)
        ended = box.command(stored.ended).collect()
        assert (ended.stdout, ended.stderr, ended.exit_code) == ("out\n", "err\n", 3)
        assert box.info().state is SandboxState.PAUSED
        assert add(box, 1) == 1102
        assert (box.run("echo $OWN; cat note").stdout, box.files.read("data")) == ("variable\nlatest\n", DATA)
        with box.fork()[0] as fork:
            assert add(fork, 1) == 1103
        newer = box.snapshot()
        for snapshot, total, note in (("first", 1, "first"), ("left", 11, "left"), (newer, 1102, "latest")):
            box.rollback(snapshot)
            assert (add(box, 0), box.files.read_text("note")) == (total, f"{note}\n")

    def test_a_sandbox_that_down_paused_goes_on(self, stored, home):
        with home.client(tenant="busy") as busy:
            box = busy.sandbox(stored.running)
            assert box.info().state is SandboxState.PAUSED
            assert add(box, 1) == 6

    def test_a_snapshot_is_restored_read_compared_and_booted_cold(self, operator):
        with operator.create(snapshot="right") as box:
            assert (add(box, 1), box.files.read("note")) == (102, b"right\n")
        assert_has_the_files_of_left(operator.snapshot_files("left"))
        assert str(operator.diff("first", "left", "/tmp")) == "added    /tmp/inherited\nchanged  /tmp/note"
        with operator.create(snapshot="left", cold=True) as box:
            assert_has_the_files_of_left(box.files)

    def test_a_repeated_request_makes_no_second_sandbox(self, stored, operator):
        assert create_once(operator).id == stored.tree

    def test_each_template_gives_what_it_was_built_with(self, operator):
        with operator.create("base") as box:
            assert box.run("echo $(whoami) $PWD").stdout == "user /home/user\n"
        with operator.create("built") as box:
            assert_runs_as_built(box)
        with operator.create("private") as box:
            assert box.run("echo $FROM").stdout == "image\n"
        with operator.create("saved") as box:
            assert_has_the_files_of_left(box.files)

    def test_a_tenant_has_the_shared_templates_and_its_own_snapshots_and_checkpoints(self, stored, home):
        with home.client(stored.tokens["user"]) as tenant:
            assert tenant.snapshot_files("first").read("note") == b"the tenant's\n"
            box = tenant.sandbox(stored.tenants)
            assert box.files.read("note") == b"spoilt\n"
            box.undo()
            assert box.files.read("note") == b"the tenant's\n"
            with tenant.create("built") as new:
                assert_runs_as_built(new)
            for look in (
                lambda: tenant.template("private"),
                lambda: tenant.snapshot("left"),
                tenant.sandbox(stored.tree).info,
            ):
                with pytest.raises(NotFoundError):
                    look()

    def test_each_token_has_the_rights_that_it_had(self, stored, home):
        for name, role, sandbox in (
            ("user", "user", ""),
            ("viewer", "viewer", ""),
            ("sandbox", "user", stored.tenants),
        ):
            with home.client(stored.tokens[name]) as client:
                caller = client.caller()
                assert (caller.tenant, caller.role, caller.sandbox_id) == (TENANT, role, sandbox)
        with home.client(stored.tokens["viewer"]) as viewer, pytest.raises(PermissionDeniedError):
            viewer.create("built")
        with home.client(stored.tokens["revoked"]) as revoked, pytest.raises(AuthenticationError):
            revoked.caller()
        with home.client(stored.tokens["operator"]) as operator:
            assert operator.caller().role == "admin"

    def test_a_context_keeps_its_variables(self, stored, operator):
        assert operator.sandbox(stored.networked).run_code("answer", timeout=120, check=True).text == "42"

    def test_a_policy_its_secret_and_its_side_effects_hold(self, stored, home, operator):
        box = operator.sandbox(stored.networked)
        effects = box.rollback("unsent").side_effects.connections
        assert [(str(effect), effect.count) for effect in effects] == [(API, 1)]
        # The guest also has to trust the authority that it was given before the upgrade.
        assert f"x-key: {SECRET}" in headers_that_arrive(home, box)
        assert box.info().network.allow == [API]

    def test_a_preview_url_and_a_signed_url_still_open(self, stored, home):
        # No call wakes a sandbox of E2B's.
        with home.client(tenant="e2b") as client:
            [sandbox] = client.sandboxes()
            client.sandbox(sandbox.id).resume()
        assert (get(stored.preview), get(stored.signed_url)) == ("a page", "through the gateway")

    def test_the_audit_log_has_every_entry(self, stored, operator):
        assert {entry["kind"] for entry in stored.audit} == {"call", "command", "transfer", "connection"}
        assert_kept(stored.audit, plain(operator.audit(all_tenants=True).entries)[: len(stored.audit)])

    def test_usage_counts_on_under_the_configured_quota(self, stored, found):
        [before], [after] = stored.usage, found.usage
        assert after["sandboxes"] == {"used": 1, "quota": 17}
        # The release charged nothing for output, or for disk blocks that were rewritten or zero.
        [disk] = [one for one in found.disk.tenants if one.tenant == TENANT]
        on_disk = disk.memory_bytes + disk.disk_bytes + disk.image_bytes + disk.output_bytes
        assert after["stored_bytes"]["used"] >= before["stored_bytes"]["used"] > 0
        # `df` counts whole blocks.
        assert after["stored_bytes"]["used"] == pytest.approx(on_disk + after["reserved_bytes"], abs=32 << 10)
        for total in ("running_seconds", "cpu_seconds", "memory_gib_seconds", "calls"):
            assert round(after[total], 6) >= round(before[total], 6) > 0, total

    def test_a_finished_job_has_its_status_events_and_files(self, stored, home):
        job = read_job(home, stored.job["status"]["job_id"])
        assert_kept(stored.job, job)
        assert b"+sort -n | tail -n 1\n" in job["files"]["patch"]

    def test_the_exports_run_with_their_memory_in_a_new_tenant(self, stored, home, operator):
        operator.create_tenant("new")
        with home.client(tenant="new") as client:
            snapshot = client.import_snapshot(stored.folder / "left.export")
            assert snapshot.cold_only_reason == ""
            with client.create(snapshot=snapshot) as box:
                assert add(box, 1) == 12
                assert_has_the_files_of_left(box.files)
            client.import_template("imported", stored.folder / "template.export")
            with client.create("imported") as box:
                assert_runs_as_built(box)

    def test_fsck_finds_no_damage(self, stored, home):
        report = json.loads(home.cli("fsck", "--json"))
        assert report["damage"] == [] and report["checked_files"] > 0
        assert report["checked_snapshots"] >= sum(len(each["snapshots"]) for each in stored.records.values())


def test_an_export_brings_all_its_files_to_a_new_home(stored):
    """Only a cold boot is promised here, since a new home lacks the release's Firecracker once today's is another."""
    with new_home() as path, (home := Home(path, PROGRAM)).running(), home.client() as client:
        home.cli("snapshots", "import", stored.folder / "left.export", "--name", "moved")
        with client.create(snapshot="moved", cold=True) as box:
            assert_has_the_files_of_left(box.files)
