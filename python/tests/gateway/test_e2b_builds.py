"""E2B's template builds, and its client from npm."""

import subprocess

import e2b
import pytest
from e2b import Sandbox, Template
from images import oci_layout, registry, write
from support import REPOSITORY, token

pytestmark = pytest.mark.usefixtures("e2b_env")
# The size at which `base` has been booted already.
WARM = {"cpu_count": 1, "memory_mb": 512}


@pytest.mark.full
def test_a_template_is_built_from_steps_and_only_its_start_command_keeps_their_variables(tmp_path, unique, tenant):
    write(tmp_path, {"app/main.txt": "main", "app/in/deep.txt": "deep", "a.cfg": "a", "b.cfg": "b"})
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_workdir("/srv/app")
        .copy("app", ".")
        .copy("*.cfg", "/etc/own", user="root", mode=0o600)
        .copy("a.cfg", "renamed.txt")
        .set_envs({"A": "1", "PATH": "/opt/own:$PATH"})
        .run_cmd("echo built $A $(id -un) | tee log")
        .set_start_cmd(
            "sleep 1000 & until pgrep -x sleep; do :; done; echo $A >/tmp/up; wait", e2b.wait_for_file("/tmp/up")
        )
    )
    lines = []
    Template.build(template, unique, on_build_logs=lambda entry: lines.append(entry.message))
    assert ("built 1 user" in lines, Template.exists(unique), Template.exists("absent")) == (True, True, False)
    with Sandbox.create(unique) as sandbox:
        look = "pwd; cat main.txt in/deep.txt renamed.txt log; stat -c '%U %a' /etc/own/b.cfg in; pgrep -cx sleep"
        assert sandbox.commands.run(look).stdout == "/srv/app\nmaindeepabuilt 1 user\nroot 600\nuser 755\n1\n"
        assert sandbox.commands.run("cat /tmp/up; echo ${A-unset}").stdout == "1\nunset\n"
    kept = tenant.template(unique).defaults.env
    assert ("A" in kept, kept["PATH"].startswith("/opt/own:")) == (False, True)
    files = tenant.snapshot(tenant.template(unique).snapshot)
    assert (files.kind.name, files.tree_id) == ("TEMPLATE", files.id), "a copy, apart from the build's snapshots"
    assert Sandbox.delete_snapshot(unique)


@pytest.mark.full
def test_a_build_repeats_only_the_steps_that_changed_or_that_skip_the_cache(tmp_path, unique):
    def build(text, *, skip_last=False, **options):
        """Returns what the commands that ran printed."""
        write(tmp_path, {"file": text})
        template = Template(file_context_path=tmp_path).from_base_image().run_cmd(f"echo ran 1 {unique}")
        template = template.copy("file", "/tmp/file").run_cmd("echo ran 3 $(cat /tmp/file)")
        template = (template.skip_cache() if skip_last else template).run_cmd("echo ran 4")
        lines = []
        Template.build(template, unique, on_build_logs=lambda entry: lines.append(entry.message), **options, **WARM)
        return [line.removeprefix("ran ").removesuffix(f" {unique}") for line in lines if line.startswith("ran ")]

    assert build("old") == ["1", "3 old", "4"]
    assert build("old") == []
    assert build("new") == ["3 new", "4"]
    assert build("new", skip_last=True) == ["4"]
    assert build("new", skip_cache=True) == ["1", "3 new", "4"]
    assert Sandbox.delete_snapshot(unique)


@pytest.mark.full
def test_a_build_starts_from_a_snapshot_with_its_variables_and_keeps_processes_between_steps(unique, tenant):
    with Sandbox.create(envs={"OWN": "snapshot's"}) as sandbox:
        snapshot = sandbox.create_snapshot()
    listed = Sandbox.list_snapshots().next_items()
    template = Template().from_template(snapshot.snapshot_id).set_envs({"A": "$OWN!"})
    template = template.run_cmd("sleep 1000 &>/dev/null & until pgrep -x sleep; do :; done").run_cmd(
        "echo $A $(pgrep -cx sleep) >/tmp/seen"
    )
    Template.build(template, unique, **WARM)
    with Sandbox.create(unique) as sandbox:
        assert sandbox.commands.run("cat /tmp/seen; echo $OWN").stdout == "snapshot's! 1\nsnapshot's\n"
    assert [it.name for it in tenant.templates() if it.name.startswith("e2b-base")] == []
    assert Sandbox.list_snapshots().next_items() == listed, "the steps are not among them"
    Template.build(
        Template().from_template(unique).set_start_cmd("cp /tmp/seen /tmp/up", "test -s /tmp/up"), unique, **WARM
    )
    with Sandbox.create(unique) as sandbox:
        assert sandbox.files.read("/tmp/up") == "snapshot's! 1\n", "a build needs no step"
    assert Sandbox.delete_snapshot(unique)


def test_a_failed_build_says_why_and_leaves_nothing(unique, tenant, tmp_path):
    before = [sandbox.id for sandbox in tenant.sandboxes()]
    with pytest.raises(e2b.BuildException, match="exited with 7: last words"):
        Template.build(Template().from_template("base").run_cmd("echo last words; exit 7"), unique)
    with pytest.raises(e2b.BuildException, match="a download into a pipe failed"):
        Template.build(Template().from_template("base").run_cmd("curl -s http://127.0.0.1:9 | sh"), unique)
    with pytest.raises(e2b.BuildException, match=r"reference|name"):
        Template.build(Template().from_image(f"oci:{tmp_path}"), unique)
    assert ([sandbox.id for sandbox in tenant.sandboxes()], Template.exists(unique)) == (before, False)


@pytest.mark.full
def test_a_template_is_built_on_an_image_from_a_registry(tmp_path, unique, monkeypatch):
    # Only an admin can pull from loopback.
    monkeypatch.setenv("E2B_API_KEY", token())
    with registry(tmp_path / "registry", oci_layout(tmp_path / "layout", "--config.env=A=1")) as image:
        Template.build(Template().from_image(image, "user", "secret").run_cmd("echo $A $(id -un) >made"), unique)
    with Sandbox.create(unique) as sandbox:
        assert sandbox.files.read("/home/user/made") == "1 user\n"
    assert Sandbox.delete_snapshot(unique)


@pytest.mark.full
@pytest.mark.slowest
def test_the_client_from_npm_works(e2b_env):
    ran = subprocess.run([REPOSITORY / "scripts/node-test.sh"], capture_output=True, text=True)
    assert (ran.returncode, "# fail 0" in ran.stdout) == (0, True), ran.stdout + ran.stderr
