"""Finds the faults of a sandbox that would otherwise be scored as a model's failure."""

import re
import signal
from contextlib import suppress

from sandtree import AsyncSandbox, RunResult, errors

# Exit codes of a program that somebody has stopped on purpose.
_STOPPED = {128 + number for number in (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)}
# For a container on cgroup v2, for one on a hybrid host, and for a VM. In a container the last counts for the host.
_KILL_COUNTS = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat"]


class MemoryLimitExceededError(errors.WorkloadError):
    """Harbor goes by this name: it gives the trial no reward."""


class ContainerFailedError(errors.WorkloadError):
    """Its command did not start or has crashed, or it never became healthy."""


class Monitor:
    def __init__(self, sandbox: AsyncSandbox) -> None:
        self._sandbox = sandbox
        self._earlier_kills = 0
        self._kill_counts = _KILL_COUNTS
        self.command_id: str | None = None
        """Of the container's own command, while that may be running."""

    @classmethod
    async def begin(cls, sandbox: AsyncSandbox) -> "Monitor":
        """What happened before the sandbox's snapshot was taken does not count."""
        monitor = cls(sandbox)
        monitor._earlier_kills = await monitor._kills_for_memory()
        return monitor

    async def check(self) -> None:
        """Raises for as long as the sandbox has the fault in its history, so catching the error once hides nothing."""
        if await self._kills_for_memory() > self._earlier_kills:
            memory_mib = (await self._sandbox.info()).size.memory_mib
            raise MemoryLimitExceededError(
                f"a process was killed, since the sandbox ran out of its {memory_mib} MiB of memory; give the task more"
            )
        if self.command_id is not None:
            await self._check_command(self.command_id)

    async def check_at_end(self) -> None:
        """The harness's own code may have destroyed or paused the sandbox by now."""
        with suppress(errors.NotFoundError, errors.WrongStateError):
            await self.check()

    async def _kills_for_memory(self) -> int:
        """The kernel's count. A command's result misses a kill in the background, or in a script that exits with 0."""
        for path in self._kill_counts:
            with suppress(errors.WorkloadError):
                counts = await self._sandbox.files.as_user("0").read(path, length=1 << 16)
                if found := re.search(rb"^oom_kill (\d{1,20})$", counts, re.MULTILINE):
                    self._kill_counts = [path]
                    return int(found[1])
        return 0

    async def _check_command(self, id: str) -> None:
        try:
            # Looked up each time, since a rollback ends a handle.
            command = await self._sandbox.command(id)
        except errors.NotFoundError as error:
            if error.reason != "COMMAND_NOT_FOUND":
                raise
            return
        if (result := (await command.info()).result) is None:
            return
        if result.exit_code != 0 and result.exit_code not in _STOPPED:
            raise ContainerFailedError(f"the container's command {ending(await command.collect())}")
        self.command_id = None


def ending(result: RunResult) -> str:
    how = "timed out" if result.timed_out else f"ended with exit code {result.exit_code}"
    return f"{how}, after {(result.stdout_excerpt + result.stderr).strip()[-500:]!r}"
