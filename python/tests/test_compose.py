"""Compose files, as both harnesses read them."""

import json

import pytest
from images import write
from support import with_async_client

from sandtree import InvalidArgumentError
from sandtree import _proto as pb
from sandtree._containers import Container, Health, Recipe, compose

WHOLE = """\
version: "3"
x-shared: &shared
  init: true
  user: 1000:10
services:
  default:
    <<: *shared
    image: only-a-name
    build:
      context: app
      dockerfile: test.Dockerfile
      target: last
      args: [VERSION=1.10, UNSET_HERE]
    entrypoint: [/init, --]
    command: serve "two words"
    working_dir: /app
    env_file: app.env
    environment:
      VERSION: 1.10
      DEBUG: no
      PRICE: $$5 für ${FROM_DOTENV}
    healthcheck:
      test: [CMD, probe]
      interval: 1m30s
      timeout: 500ms
      retries: 2
      start_period: 1s
    deploy:
      resources:
        limits: {cpus: "0.5", memory: 1.5GB, pids: 64}
"""


@pytest.fixture
def read(daemon, tmp_path):
    def read(text, encoding="utf-8", **variables):
        (tmp_path / "compose.yaml").write_bytes(text.encode(encoding))
        return with_async_client(lambda client: compose.read(client, str(tmp_path / "compose.yaml"), variables))

    return read


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_service_is_read_as_compose_reads_it(read, tmp_path, encoding, line_end):
    env_file = "\ufeff# Note\r\nDEBUG=yes\r\nexport A='$KEPT'\r\nB=\"${A}!\" # Note\r\n"
    write(tmp_path, {".env": "FROM_DOTENV=this", "app.env": env_file})
    assert read(WHOLE.replace("\n", line_end), encoding) == Container(
        recipe=Recipe(
            dockerfile=f"{tmp_path}/app/test.Dockerfile",
            context=f"{tmp_path}/app",
            target="last",
            args=(("VERSION", "1.10"),),
            cpus=0.5,
            memory_mib=1536,
            user="1000:10",
            cwd="/app",
        ),
        entrypoint=("/init", "--"),
        command=("serve", "two words"),
        health=Health(argv=("probe",), timeout=0.5, total_timeout=182),
        env={"A": "$KEPT", "B": "$KEPT!", "VERSION": "1.10", "DEBUG": "no", "PRICE": "$5 für this"},
        network="open",
        processes=64,
    )


@pytest.mark.parametrize(
    ("service", "networks", "policy"),
    [
        ("network_mode: none", "{}", "none"),
        ("network_mode: bridge", "{}", "open"),
        ("init: true", "{default: {internal: true}}", "none"),
        ("networks: [a]", "{a: {internal: true}, b: }", "none"),
        ("networks: {a: , b: }", "{a: {internal: true}, b: }", "open"),
    ],
)
def test_a_service_has_the_internet_only_if_docker_would_give_it(read, service, networks, policy):
    assert read(f"services: {{a: {{image: a, {service}}}}}\nnetworks: {networks}").network == policy


def test_a_variables_value_stays_text(read):
    value = "a\n    privileged: ${B} '\"}"
    assert read("services: {a: {image: a, environment: [A=$A]}}", A=value, B="b").env == {"A": value}


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("$SET/${SET}x/$UNSET/$$SET/$ 1 }", "s/sx//$SET/$ 1 }"),
        ("${UNSET-d} ${EMPTY-d} ${EMPTY:-d} ${SET:-d}", "d  d s"),
        ("${UNSET+o} ${EMPTY+o} ${EMPTY:+o} ${SET:+o}", " o  o"),
        ("${UNSET:-${EMPTY:-<$SET>}} ${SET:-${UNSET?not asked}} ${EMPTY?set}", "<s> s "),
    ],
)
def test_variables_are_filled_in(read, text, filled):
    content = json.dumps({"services": {"a": {"image": "a", "environment": {"A": text}}}})
    assert read(content, SET="s", EMPTY="").env["A"] == filled


@pytest.mark.parametrize(
    ("service", "cause"),
    [
        ("volumes: ['.:/app'], cap_drop: [ALL]", "does not support services.a.volumes, services.a.cap_drop"),
        ("deploy: {resources: {reservations: {devices: [{}]}}}", "services.a.deploy.resources.reservations.devices"),
        ("build: {secrets: [key]}", "services.a.build.secrets"),
        ("build: 'https://a.test/a.git'", "must be a folder"),
        ("network_mode: host", "network_mode is none or bridge"),
        ("networks: [other]", "'other', which the file does not define"),
        ("platform: linux/arm64", "only be linux/amd64"),
        ("security_opt: [no-new-privileges]", "only lift"),
        ("mem_limit: '1,5g'", "mem_limit is a size"),
        ("cpus: nan", "cpus is a number"),
        ("healthcheck: {timeout: 5}", "timeout is a time"),
        ("healthcheck: {test: [probe]}", "healthcheck.test is"),
        ("command: say 'half", "command can't be split"),
        ("environment: {A: [b]}", "environment.A must be text"),
        ("user: '${WHO:?say who}'", "WHO is needed: say who"),
        ("user: '${WHO'", "not followed by a variable's name"),
        ("user: '${WHO:-a'", "with no }"),
        ("image: b", "line 1 repeats the key 'image'"),
        ("user: [", "not valid YAML"),
        pytest.param("user: " + "[" * 1000, "not valid YAML", id="deep"),
    ],
)
def test_what_cant_be_honoured_is_refused_by_name(read, service, cause):
    with pytest.raises(InvalidArgumentError) as caught:
        read(f"services: {{a: {{image: a, {service}}}}}")
    assert "compose.yaml: " in str(caught.value) and cause in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no service"),
        ("- a", "must be a mapping"),
        ("services: {a: }", "services.a.image is missing"),
        ("services: {web: , db: , cache: }", "this has 3: web, db, cache"),
        ("include: [b.yaml]\nservices: {a: {image: a}}", "does not support include"),
    ],
)
def test_a_file_needs_exactly_one_service(read, text, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        read(text)


def test_a_small_file_cant_grow_past_its_limits(read, tmp_path, monkeypatch):
    monkeypatch.delenv("A", raising=False)
    wide = "x-a: &a {" + ", ".join(f"k{n}: v" for n in range(1000)) + "}\nservices: {a: {image: a}}\nx-b: [%s]"
    assert read(wide % ("{<<: *a}," * 10)).recipe.image == "a"
    with pytest.raises(InvalidArgumentError, match="over 100000 keys"):
        read(wide % ("{<<: *a}," * 100))
    aliases = f"x-a: &a {'a' * 1024}\nservices: {{a: {{image: a, command: [%s]}}}}"
    assert len(read(aliases % ("*a," * 1023)).command) == 1023
    with pytest.raises(InvalidArgumentError, match="over 1 MiB"):
        read(aliases % ("*a," * 1024))
    write(tmp_path, {".env": "A=a\n" + "A=$A$A\n" * 40})
    with pytest.raises(InvalidArgumentError, match="over 1 MiB"):
        read("services: {a: {image: $A}}")


@pytest.mark.parametrize(
    ("context", "expected"),
    [("..", "{}/.."), ("../app-$V", "{}/../app-1"), ("${ROOT}/..", "/srv/.."), ("${NEAR}/app", "{}/../../app")],
)
def test_a_context_can_lie_outside_the_files_folder(read, tmp_path, context, expected):
    write(tmp_path, {".env": "NEAR=../.."})
    container = read(f"services: {{a: {{build: '{context}'}}}}", V="1", ROOT="/srv")
    assert container.recipe.context == expected.format(tmp_path)


class FixedAnswer:
    """In place of a client."""

    def __init__(self, **result):
        self.result = pb.ComposeResult(**result)
        self.sent = []

    async def _read_compose(self, file):
        self.sent.append(file.SerializeToString())
        return self.result


async def test_the_daemon_gets_no_variable_and_no_outside_path_that_the_file_does_not_name(tmp_path, monkeypatch):
    files = {"task/compose.yaml": "services: {a: {image: $NAMED, build: ../app}}", "task/.env": "A=private"}
    path = str(write(tmp_path, files | {"other.env": "B=private"}) / "task/compose.yaml")
    monkeypatch.setenv("NAMED", "public")
    monkeypatch.setenv("UNNAMED", "private")
    daemon = FixedAnswer(service={"image": "a"})
    await compose.read(daemon, path, {})
    assert [(b"public" in sent, b"private" in sent) for sent in daemon.sent] == [(True, False)]
    for outside in ("../other.env", str(tmp_path / "other.env"), "..", "/", "~", "../app/..", "a/../.."):
        for answer in (
            {"needed_env_files": [outside]},
            {"service": {"build": {"context": outside, "dockerfile": "Dockerfile"}}},
            {"service": {"build": {"context": ".", "dockerfile": outside}}},
            {"service": {"image": f"oci:{outside}"}},
        ):
            with pytest.raises(InvalidArgumentError, match="spells out"):
                await compose.read(FixedAnswer(**answer), path, {})


@pytest.mark.parametrize(
    ("text", "is_sent"),
    [
        *[(text, True) for text in ["a: $KEY", "a: ${KEY:-b}", "  # $KEY", "- KEY", "[KEY, B]", "KEY:", "KEY: null"]],
        *[(text, True) for text in ["{KEY: , B: b}", '"KEY": ~', "KEY: # From the shell", "KEY: *nothing", "KEY\r\n"]],
        *[(text, False) for text in ["KEY: dummy", '"KEY": "dummy"', "- KEY=dummy", "# Needs KEY", "a: $KEYS"]],
    ],
)
def test_the_daemon_gets_only_the_variables_that_a_file_takes(text, is_sent):
    assert compose._takes_variable(text, "KEY") == is_sent
