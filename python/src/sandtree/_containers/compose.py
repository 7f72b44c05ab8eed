"""A Compose file with one service. What would change the service's behaviour is honoured, or refused by name."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from sandtree.errors import InvalidArgumentError

from . import Container, Health, Recipe, Rules, document
from .section import Section, Variables

# A sandbox is a whole machine with an init of its own: root can do anything in it, and its clients reach any port.
_HARMLESS = (
    *("cap_add", "cgroup", "container_name", "expose", "init", "labels", "logging", "mem_reservation", "memswap_limit"),
    *("ports", "privileged", "pull_policy", "restart", "stdin_open", "stop_grace_period", "stop_signal", "tty"),
)
_LEAST_MEMORY_MIB = 128


def read(path: str, variables: Mapping[str, str], base: Recipe | None = None) -> Container:
    """`variables` go over the process's. `base` has the image or the Dockerfile of a service that names neither."""
    with _in(path):
        folder, known = os.path.dirname(os.path.abspath(path)), {**os.environ, **variables}
        if os.path.isfile(dotenv := os.path.join(folder, ".env")):
            known = document.read_variables(dotenv, known) | known
        return _container(document.load(path), folder, Variables(known), base)


def parse(content: object, folder: str) -> Container:
    """As `read`, for a file's content."""
    with _in("the Compose configuration"):
        return _container(content, folder, Variables(os.environ), None)


def service_name(path: str) -> str:
    """It needs no variables, so a file can be checked before they are known."""
    with _in(path):
        return _only(Section(document.load(path), "", Variables({})).section("services"))


@contextmanager
def _in(place: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{place}: {error}") from None


def _only(services: Section) -> str:
    names = list(services.unread)
    if not names:
        raise InvalidArgumentError("it has no service under `services`")
    if len(names) > 1:
        raise InvalidArgumentError(f"a sandbox runs one service, and this has {len(names)}: {', '.join(names)}")
    return names[0]


def _container(content: object, folder: str, variables: Variables, base: Recipe | None) -> Container:
    top = Section(content, "", variables)
    services = top.section("services")
    service = services.section(_only(services))
    env: dict[str, str] = {}
    for name in service.texts("env_file"):
        env |= document.read_variables(os.path.join(folder, name), variables.values)
    if (platform := service.text("platform")) and not platform.startswith(("linux/amd64", "linux/x86_64")):
        raise service.error("platform", f"can only be linux/amd64, not {platform!r}")
    if not all(option.endswith("unconfined") for option in service.texts("security_opt")):
        raise service.error("security_opt", "can only lift restrictions")

    deploy = service.section("deploy")
    resources = deploy.section("resources")
    limits = resources.section("limits")
    cpus = [service.number("cpus"), limits.number("cpus")]
    memory = [service.mebibytes("mem_limit"), limits.mebibytes("memory")]
    processes = [service.number("pids_limit"), limits.number("pids")]
    memory_mib = memory[1] or memory[0]
    recipe = replace(
        _source(service, folder, base),
        cpus=cpus[1] or cpus[0] or None,
        memory_mib=max(memory_mib, _LEAST_MEMORY_MIB) if memory_mib else None,
        user=service.text("user"),
        cwd=service.text("working_dir"),
    )
    container = Container(
        recipe=recipe,
        entrypoint=service.argv("entrypoint"),
        command=service.argv("command"),
        health=_health(service.section("healthcheck")),
        env=env | service.pairs("environment"),
        network=_network(service, top.section("networks")),
        processes=max(int(processes[1] or processes[0] or 0), 0),
    )
    resources.section("reservations").finish("cpus", "memory")
    for section in (limits, resources, deploy):
        section.finish()
    service.finish(*_HARMLESS)
    top.finish("name", "version", "volumes")
    return container


def _source(service: Section, folder: str, base: Recipe | None) -> Recipe:
    # Beside `build`, it only names the result.
    image = service.text("image")
    if service.unread.get("build") is None:
        if image:
            return Recipe(image=image)
        if base is None:
            raise service.error("image", "is missing, and so is `build`")
        return base
    context = service.text("build") if service.is_text("build") else None
    build = service.section("build")
    context = context or build.text("context") or "."
    if "://" in context or context.startswith("git@"):
        raise build.error("context", f"must be a folder on this machine, not {context!r}")
    context = os.path.join(folder, os.path.expanduser(context))
    recipe = Recipe(
        dockerfile=os.path.join(context, build.text("dockerfile") or "Dockerfile"),
        context=context,
        target=build.text("target"),
        args=tuple(sorted(build.pairs("args").items())),
        no_cache=build.flag("no_cache"),
        network="none" if build.text("network") == "none" else "open",
    )
    build.finish("cache_from", "cache_to", "labels", "pull", "tags")
    return recipe


def _network(service: Section, networks: Section) -> Rules:
    mode = service.text("network_mode")
    if mode not in (None, "none", "bridge", "default"):
        raise service.error("network_mode", f"is none or bridge here, not {mode!r}")
    is_mapping = isinstance(service.unread.get("networks"), dict)
    joined = list(service.section("networks").unread) if is_mapping else service.texts("networks")
    if mode:
        return "none" if mode == "none" else "open"
    internal = []
    for name in dict.fromkeys(joined or ["default"]):
        if name != "default" and name not in networks.unread:
            raise service.error("networks", f"has {name!r}, which the file does not define")
        network = networks.section(name)
        internal.append(network.flag("internal"))
        # Another may well have been set up to reach less than the internet.
        if network.text("driver") not in (None, "bridge"):
            raise network.error("driver", "can only be bridge")
        network.finish("labels", "name")
    return "none" if all(internal) else "open"


def _health(check: Section) -> Health:
    test = ["CMD-SHELL", *check.texts("test")] if check.is_text("test") else check.texts("test")
    match ["NONE"] if check.flag("disable") else test:
        case []:
            argv = None
        case ["NONE"]:
            argv = []
        case ["CMD", _, *_]:
            argv = test[1:]
        case ["CMD-SHELL", script]:
            argv = ["/bin/sh", "-c", script]
        case _:
            raise check.error("test", "is a string, or a list of NONE, CMD and its words, or CMD-SHELL and a script")
    timeout, interval = check.seconds("timeout") or 30, check.seconds("interval") or 30
    patience = (check.seconds("start_period") or 0) + (check.number("retries") or 3) * (interval + timeout)
    check.finish("start_interval")
    return Health(argv=None if argv is None else tuple(argv), timeout=timeout, patience=patience)
