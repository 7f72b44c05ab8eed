"""An environment for Harbor: `harbor run --env sandtree.harbor:SandtreeEnvironment`. It needs the extra `harbor`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult, HealthcheckError, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from sandtree import AsyncClient, AsyncFiles, AsyncSandbox, Client, FileKind, Limits, errors
from sandtree._async.runtime import finish
from sandtree._containers import Container, Recipe, Rules, compose, launch
from sandtree._containers.faults import ContainerFailedError, Monitor
from sandtree._leases import BLOCK_LIFETIME

__all__ = ["SandtreeEnvironment", "SandtreeOptions"]


class RuntimeRequestError(RuntimeError):
    """Sandtree's own failure. Harbor goes by this name: it gives the trial no reward."""


@contextmanager
def _without_reward() -> Iterator[None]:
    """Harbor grades a trial that ends with an error whose name it does not know."""
    try:
        yield
    except ContainerFailedError as error:
        raise HealthcheckError(str(error)) from error
    except (errors.ServiceError, errors.QuotaExceededError) as error:
        raise RuntimeRequestError(str(error)) from error


class SandtreeOptions(EnvironmentOptions):
    """Given as `--ek NAME=VALUE`."""

    build_network: Rules | None = Field(
        None, description="What a Dockerfile's steps can reach: none, open, or a list of rules. Open by default."
    )
    max_wait: float = Field(
        3600, ge=0, le=3600, description="Seconds to wait for room on a full host, within the task's build time-out."
    )
    lifetime: float = Field(
        BLOCK_LIFETIME,
        ge=0,
        description="Seconds until a stopped run's sandbox is paused, and a day later deleted. 0 is never.",
    )


class SandtreeEnvironment(BaseEnvironment):
    options_model = SandtreeOptions
    options: SandtreeOptions
    _client: AsyncClient | None = None
    _sandbox: AsyncSandbox | None = None
    _monitor: Monitor | None = None
    """Once the start has succeeded."""
    _cut_off = False
    """By its Compose file, which no policy undoes."""

    @staticmethod
    def type() -> str:
        return "sandtree"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        try:
            with Client() as client:
                client.caller()
        except errors.SandtreeError as error:
            raise SystemExit(f"Sandtree can't be used: {error}") from None

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @property
    def sandbox(self) -> AsyncSandbox:
        """For agents and verifiers that snapshot, roll back or fork."""
        if self._sandbox is None:
            raise errors.WrongStateError("the environment is not running")
        return self._sandbox

    async def start(self, force_build: bool) -> None:
        with _without_reward():
            await self._start(force_build)

    async def _start(self, force_build: bool) -> None:
        self._client = AsyncClient()
        try:
            try:
                # Not when this object is made, where one task that can't run would end the whole job.
                container = await self._container(self._client, force_build)
                built = await launch.build(self._client, container, self.logger)
            except (errors.CallerError, errors.WorkloadError, OSError) as error:
                raise SandboxBuildFailedError(str(error)) from error
            self._cut_off = container.network == "none"
            made = await self._client.create(
                built.template,
                env=container.env | self._startup_env(),
                network=self._rules(self.network_policy),
                limits=Limits(processes=container.processes) if container.processes else None,
                labels={"framework": "harbor", "harbor.session": self.session_id[:200]},
                max_wait=self.options.max_wait,
                lifetime=self.options.lifetime,
                after_lifetime="pause_then_delete" if self.options.lifetime else None,
            )
            self._sandbox = await made.__aenter__()
            for folder in self._mount_targets(writable_only=True):
                await self._files.make_folder(folder)
                await self._files.set_attributes(folder, mode=0o777)
            monitor = await Monitor.begin(self.sandbox)
            await launch.start(self.sandbox, container, built, monitor)
            await self._upload_environment_dir_after_start()
            self._monitor = monitor
        except BaseException:
            await self.stop(delete=True)
            raise

    async def stop(self, delete: bool) -> None:
        client, sandbox, self._client, self._sandbox = self._client, self._sandbox, None, None
        monitor, self._monitor = self._monitor, None
        if client is None:
            return

        async def leave() -> None:
            async with client:
                if sandbox and delete:
                    await sandbox.__aexit__(None, None, None)
                elif sandbox:
                    client._connection.leases.end(sandbox.id)
                    await sandbox.update(lifetime=0)
                    await sandbox.pause()
                    self.logger.info(f"Kept {sandbox.id}, paused; to destroy it: sandtree rm {sandbox.id}")

        try:
            if monitor:
                with _without_reward():
                    await monitor.check_at_end()
        finally:
            await finish(leave)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        with _without_reward():
            try:
                result = await self.sandbox.run(
                    command, cwd=cwd, env=self._merge_env(env), user=self._user(user), timeout=timeout_sec or 0
                )
            except (errors.BadWorkingFolderError, errors.GuestExhaustedError, errors.InvalidArgumentError) as error:
                # An agent can cause these, so it gets to read them, and the trial goes on.
                return ExecResult(stdout="", stderr=f"{error}\n", return_code=126)
            if self._monitor:
                await self._monitor.check()
        if result.timed_out:
            # As Harbor's Docker environment does. A TimeoutError would pass for the whole phase's.
            raise RuntimeError(f"the command timed out after {timeout_sec} s")
        return ExecResult(stdout=result.stdout_excerpt, stderr=result.stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        with _without_reward():
            await self._files.upload(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        with _without_reward():
            await self._files.upload_folder(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        with _without_reward():
            await self._files.download(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        # Harbor reads and writes in these folders, and would follow an agent's link to any file of this machine.
        with _without_reward():
            await self._files.download_folder(source_dir, target_dir, outward_links=False)

    async def is_dir(self, path: str, user: str | int | None = None) -> bool:
        return await self._kind(path, user) == FileKind.FOLDER

    async def is_file(self, path: str, user: str | int | None = None) -> bool:
        return await self._kind(path, user) == FileKind.FILE

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with _without_reward():
            await self.sandbox.update(network=self._rules(network_policy))

    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )
        if self._host_mounts:
            raise errors.InvalidArgumentError("a sandbox can't mount this machine's folders")

    async def _container(self, client: AsyncClient, force_build: bool) -> Container:
        folder, task = self.environment_dir.absolute(), self.task_env_config
        if definition.should_use_prebuilt_docker_image(folder, docker_image=task.docker_image, force_build=force_build):
            recipe = Recipe(image=task.docker_image)
        else:
            recipe = Recipe(dockerfile=str(folder / definition.DOCKERFILE_NAME))
        container = Container(recipe=recipe, network="open")
        if (path := folder / definition.COMPOSE_FILE_NAME).exists():
            if (name := await compose.service_name(client, str(path))) != MAIN_SERVICE_NAME:
                # Harbor adds its own service to those of the file.
                raise errors.InvalidArgumentError(
                    f"{path}: a sandbox runs one service, and this task has 2: {MAIN_SERVICE_NAME}, {name}"
                )
            container = await compose.read(
                client, str(path), self._startup_env() | {"CONTEXT_DIR": str(folder)}, recipe
            )
        recipe = replace(container.recipe, cwd=task.workdir or container.recipe.cwd).overridden(
            cpus=self._effective_cpus,
            memory_mib=self._effective_memory_mb,
            disk_mib=self._effective_storage_mb,
            network=self.options.build_network,
        )
        command = launch.SLEEP if container.command is None else container.command
        return replace(container, recipe=recipe, command=command)

    def _rules(self, policy: NetworkPolicy) -> Rules:
        if policy.network_mode == NetworkMode.NO_NETWORK or self._cut_off:
            return "none"
        return "open" if policy.network_mode == NetworkMode.PUBLIC else tuple(policy.allowed_hosts)

    @property
    def _files(self) -> AsyncFiles:
        return self.sandbox.files.as_user("0")

    def _user(self, user: str | int | None) -> str | None:
        resolved = self._resolve_user(user)
        return None if resolved is None else str(resolved)

    async def _kind(self, path: str, user: str | int | None) -> FileKind | None:
        try:
            with _without_reward():
                return (await self.sandbox.files.as_user(self._user(user)).stat(path, follow_links=True)).kind
        except errors.GuestOSError:
            return None
