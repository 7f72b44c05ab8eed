"""E2B's template builds, and its client from npm."""

import subprocess

import e2b
import pytest
from e2b import Sandbox, Template
from images import oci_layout, registry, write
from support import REPOSITORY, token

pytestmark = pytest.mark.usefixtures("e2b_env")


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
        .set_start_cmd("echo $A >/tmp/up; sleep 1000", e2b.wait_for_file("/tmp/up"))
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
def test_the_client_from_npm_works(e2b_env):
    ran = subprocess.run([REPOSITORY / "scripts/node-test.sh"], capture_output=True, text=True)
    assert (ran.returncode, "# fail 0" in ran.stdout) == (0, True), ran.stdout + ran.stderr
