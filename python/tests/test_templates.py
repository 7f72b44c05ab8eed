"""Templates from images, Dockerfiles and snapshots."""

import asyncio
import re
import subprocess
import tarfile

import pytest
from images import busybox, oci_layout, registry, write
from support import END, entry, eventually

from sandtree import AsyncClient, BuildFailedError, Defaults, InvalidArgumentError, Size


@pytest.fixture
def name(client, unique):
    yield unique
    client.delete_template(unique, missing_ok=True)


def test_an_image_gives_commands_its_user_folder_and_variables_in_either_format(client, tmp_path):
    image = oci_layout(tmp_path / "layout", "--config.user=app", "--config.workingdir=/app", "--config.env=A=b")
    with client.create(image=image, memory_mib=128) as box:
        assert box.run("echo $(whoami) $PWD $A").stdout == "app /app b\n"
        template = client.template(box.info().template)
    archive = f"docker-archive:{tmp_path}/saved.tar"
    subprocess.run(["skopeo", "--insecure-policy", "copy", "--quiet", image, archive], check=True)
    assert template.cached and client.build_template(image=archive).name == template.name


@pytest.mark.usefixtures("daemon")
async def test_a_registry_takes_a_login_and_callers_who_ask_at_once_share_one_download(tmp_path, unique):
    with registry(tmp_path / "registry", oci_layout(tmp_path / "layout", f"--config.env=A={unique}")) as image:
        host = image.partition("/")[0]
        async with AsyncClient() as client:
            with pytest.raises(BuildFailedError, match="login"):
                await client.build_template(image=image, logins={host: ("user", "wrong")})
            builds = (client.build_template(image=image, logins={host: ("user", "secret")}) for _ in range(3))
            templates = await asyncio.gather(*builds)
    assert len({template.name for template in templates}) == 1 and templates[0].defaults.env["A"] == unique
    sent = re.findall(r'"GET (\S+/blobs/\S+) \S+" 200 .*sandtree', (tmp_path / "registry/log").read_text())
    assert len(sent) == len(set(sent)) == 2


def test_an_instruction_that_is_not_supported_is_refused_by_name_and_line(client, tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"line 2.*ONBUILD"):
        client.create(dockerfile=write(tmp_path, {"Dockerfile": "FROM scratch\nONBUILD RUN true\n"}) / "Dockerfile")


def test_root_can_keep_the_owners_in_an_archive(box, unique):
    archive, files = entry("folder", tarfile.DIRTYPE, uid=7, gid=8) + END, box.files.as_user("root")
    files.upload_archive(archive, f"/tmp/{unique}/kept", keep_owners=True)
    files.upload_archive(archive, f"/tmp/{unique}/plain")
    owners = box.run(["stat", "-c", "%u:%g", "kept/folder", "plain/folder"], cwd=f"/tmp/{unique}")
    assert owners.stdout.split() == ["7:8", "0:0"]


@pytest.mark.full
@pytest.mark.usefixtures("daemon")
async def test_a_dockerfile_repeats_only_the_step_that_changed_and_names_the_one_that_fails(tmp_path, unique):
    busybox(tmp_path / "root")
    seen = []

    def ending_with(last):
        seen.clear()
        text = f"FROM scratch\nCOPY root /\nRUN echo {unique} >/made; echo printed\n{last}\n"
        return {"dockerfile": write(tmp_path, {"Dockerfile": text}) / "Dockerfile", "on_progress": seen.append}

    async with AsyncClient() as client:
        with pytest.raises(BuildFailedError, match=r"line 4.*exit code 3.*why"):
            await client.create(**ending_with("RUN echo why; exit 3"), memory_mib=128)
        assert b"".join(news.output for news in seen) == b"printed\nwhy\n"
        async with client.create(**ending_with("RUN echo last >>/made"), memory_mib=128) as box:
            assert await box.files.read_text("/made") == f"{unique}\nlast\n"
    steps = [news.step for news in seen if news.step.startswith("Line")]
    assert [step.endswith("(cached)") for step in steps] == [True, True, False]


@pytest.mark.full
def test_a_start_command_is_running_in_each_sandbox_and_after_an_import(client, name, tmp_path):
    template = client.build_template(
        name,
        image=oci_layout(tmp_path / "layout"),
        cpus=1,
        memory_mib=128,
        disk_mib=64,
        user="app",
        cwd="/tmp",
        timeout=77,
        start="sleep 1; echo $$ >pid; mv pid ready; exec sleep 9999",
        ready=["test", "-e", "ready"],
    )
    assert template.size == Size(cpus=1, memory_mib=128, disk_mib=64) and not template.cached
    assert template.defaults == Defaults(user="app", cwd="/tmp", env=template.defaults.env, timeout=77)
    assert template.start.ready_argv == ["test", "-e", "ready"]
    client.export_template(name, tmp_path / "export")
    client.delete_template(name)
    assert client.import_template(name, tmp_path / "export").defaults == template.defaults
    with client.create(name) as box:
        eventually(lambda: box.run("cat /proc/$(cat ready)/cmdline").stdout.split("\0")[:2] == ["sleep", "9999"])


@pytest.mark.full
def test_a_snapshot_becomes_a_template_that_outlasts_it(client, name):
    with client.create() as box:
        box.files.write("/dev/shm/note", "in memory")
        snapshot = box.snapshot()
    assert client.build_template(name, snapshot=snapshot, env={"A": "b"}).snapshot == snapshot.id
    client.delete_snapshot(snapshot)
    with client.create(name) as box:
        assert box.run("echo $(whoami) $A $(cat /dev/shm/note)").stdout == "user b in memory\n"
