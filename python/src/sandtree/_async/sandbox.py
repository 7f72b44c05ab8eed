"""Calls on one sandbox."""

import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Self

from sandtree import _proto as pb
from sandtree._proto import rpc
from sandtree._wire import decode, duration, encode, snapshot_key, wait
from sandtree.errors import InvalidArgumentError, SandtreeError
from sandtree.types import (
    CheckpointPolicy,
    CommandInfo,
    ExpiryAction,
    Network,
    Output,
    RollbackResult,
    RunResult,
    SandboxInfo,
    Snapshot,
    SnapshotVerification,
    TerminalSize,
    UndoResult,
)

from . import launch, policies, runtime
from .code import CodeCalls
from .command import AsyncCommand
from .connection import Connection, new_request_id
from .desktop import AsyncDesktop
from .files import AsyncFiles
from .ports import PortCalls


class AsyncSandbox(CodeCalls, PortCalls):
    """A handle to a sandbox. Leaving a `with` block destroys the sandbox; dropping the handle leaves it running.

    Inside the block, the sandbox and its forks have a lifetime that is renewed in the background. If this process
    sleeps or dies, they are paused, and deleted a day later. Forks outlive the block's end, and then have a lifetime
    only if the caller chose one or the block raised.
    """

    def __init__(self, connection: Connection, id: str, *, lifetime_chosen: bool = False) -> None:
        self._connection = connection
        self._lifetime_chosen = lifetime_chosen
        self.id = id
        self.files = AsyncFiles(connection, id)

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}>"

    async def __aenter__(self) -> Self:
        try:
            await policies.hold(self._connection, self.id, chosen=self._lifetime_chosen)
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        forks = self._connection.leases.end(self.id, raised=error is not None)

        async def leave() -> None:
            try:
                await self.destroy(missing_ok=True)
            except SandtreeError as failure:
                if error is None:
                    raise
                error.add_note(f"sandbox {self.id} was not destroyed: {failure}")
            finally:
                await policies.release(self._connection, forks)

        try:
            await runtime.finish(leave)
        except SandtreeError as failure:
            if error is None:
                raise
            error.add_note("; ".join([str(failure), *getattr(failure, "__notes__", [])]))

    @property
    def desktop(self) -> AsyncDesktop:
        """The screen, pointer and keyboard, if the sandbox is from the template `desktop`."""
        return AsyncDesktop(self._connection, self)

    async def info(self) -> SandboxInfo:
        return await policies.info(self._connection, self.id)

    async def update(
        self,
        *,
        lifetime: float | None = None,
        after_lifetime: ExpiryAction | str | None = None,
        idle_time: float | None = None,
        after_idle_time: ExpiryAction | str | None = None,
        no_wake: bool | None = None,
        checkpoints: CheckpointPolicy | None = None,
        network: Network | None = None,
        secrets: Sequence[str] | None = None,
    ) -> SandboxInfo:
        """Changes the policies that are given. Any of the first five also starts the lifetime again.

        The sandbox is deleted after its `lifetime`, and paused when no call has used it for its `idle_time`, unless
        told to "pause", "delete" or "pause_then_delete" (a day later) instead; 0 is never. With `no_wake`, calls fail
        while it is paused.

        `network` is "none", "open", or a list of what it may reach, such as ["pypi.org", "*.example.com:443"].
        `secrets` names those of the tenant's secrets that its requests carry.
        """
        now = await self.info()
        # A lifetime that replaces the block's has the usual action, and not the block's.
        replaces_lent = lifetime and self._connection.leases.is_lent(self.id)
        if replaces_lent and now.lifecycle.after_lifetime is ExpiryAction.PAUSE_THEN_DELETE:
            after_lifetime = after_lifetime or ExpiryAction.DELETE
        lifecycle = policies.changed(
            now.lifecycle,
            lifetime=lifetime,
            after_lifetime=after_lifetime,
            idle_time=idle_time,
            after_idle_time=after_idle_time,
            no_wake=no_wake,
        )
        updated = await policies.update(self._connection, self.id, lifecycle, checkpoints, network, secrets)
        return self._note_choice(lifetime, updated)

    async def renew(self, lifetime: float | None = None) -> SandboxInfo:
        """Starts the lifetime again, with a new length if one is given. It doesn't count as use."""
        if lifetime and self._connection.leases.is_lent(self.id):
            return await self.update(lifetime=lifetime)
        return self._note_choice(lifetime, await policies.renew(self._connection, self.id, lifetime))

    def _note_choice(self, lifetime: float | None, info: SandboxInfo) -> SandboxInfo:
        if lifetime is not None:
            self._lifetime_chosen = True
            self._connection.leases.chosen(self.id, info.lifecycle.lifetime)
        return info

    async def destroy(self, *, missing_ok: bool = False) -> None:
        """Ends the sandbox. Its snapshots stay."""
        request = pb.DeleteSandboxRequest(sandbox_id=self.id)
        await self._connection.delete(rpc.DELETE_SANDBOX, request, missing_ok=missing_ok)
        self._connection.leases.drop(self.id)

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: runtime.Source | None = None,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        on_output: Callable[[Output], object] | None = None,
        request_id: str | None = None,
    ) -> RunResult:
        """Runs a command to its end. A non-zero exit code is a result, not an error.

        A string runs under bash, or sh where there is none; a list runs directly. `timeout` is in seconds, and 0 is no
        limit. Reaching it is a result. With None, reaching the sandbox's default raises CommandTimeoutError.
        `on_output` gets every byte as it comes, and the command waits for it.
        If this call is interrupted or cancelled, the command is ended.
        """
        spec = pb.CommandSpec(env=env, cwd=cwd, user=user, timeout=duration(timeout))
        request = pb.StartCommandRequest(request_id=request_id or new_request_id(), sandbox_id=self.id, spec=spec)
        return await launch.Run(self._connection, request, b"" if stdin is None else stdin, on_output).complete(command)

    async def start(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        open_stdin: bool = False,
        terminal: TerminalSize | None = None,
        service: str | None = None,
        request_id: str | None = None,
    ) -> AsyncCommand:
        """Starts a command in the background, with no time-out by default, and answers once its program runs.

        With `open_stdin` or a `terminal`, its input stays open for `write`. A `service` has that name, and restarts
        when it dies, until it is killed.
        """
        spec = pb.CommandSpec(
            env=env,
            cwd=cwd,
            user=user,
            timeout=duration(timeout),
            background=True,
            open_stdin=open_stdin,
            terminal=encode(pb.TerminalSize, terminal) if terminal else None,
            service=service,
        )
        request = pb.StartCommandRequest(request_id=request_id or new_request_id(), sandbox_id=self.id, spec=spec)
        return await launch.with_argv(command, request, lambda: launch.start(self._connection, request))

    async def command(self, id: str, *, epoch: int = 0) -> AsyncCommand:
        """Finds a command by its id or its service's name. The handle stays with its epoch; 0 is the current one."""
        request = pb.GetCommandRequest(command=pb.CommandRef(sandbox_id=self.id, epoch=epoch, command_id=id))
        return AsyncCommand(self._connection, (await self._connection.call(rpc.GET_COMMAND, request)).command.ref)

    async def commands(self, *, running_only: bool = False) -> list[CommandInfo]:
        """The commands of the current epoch, oldest first."""
        request = pb.ListCommandsRequest(sandbox_id=self.id, running_only=running_only)
        found = await self._connection.pages(rpc.LIST_COMMANDS, request, lambda page: page.commands)
        return [decode(CommandInfo, command) for command in found]

    async def snapshot(
        self,
        name: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        lifetime: float | None = None,
        temporary: bool = False,
        files_only: bool = False,
        request_id: str | None = None,
    ) -> Snapshot:
        """Keeps the memory, processes and files as they are now. Answers once that is durable.

        It is deleted after its `lifetime`, if it has one. A `temporary` one goes when this sandbox does.
        After a ProcessNotSavedError, `files_only` takes one without the processes, which run on.
        """
        request = pb.CreateSnapshotRequest(
            request_id=request_id,
            sandbox_id=self.id,
            name=name,
            labels=labels,
            lifetime=duration(lifetime),
            temporary=temporary,
            files_only=files_only,
        )
        response = await self._connection.create(
            rpc.CREATE_SNAPSHOT, request, lambda made: self._delete_snapshot(made.snapshot.id)
        )
        return decode(Snapshot, response.snapshot)

    async def rollback(
        self, snapshot: Snapshot | str, *, keep: bool | str = False, request_id: str | None = None
    ) -> RollbackResult:
        """Goes back to any snapshot of the sandbox's tree. Calls in flight end with EpochEndedError.

        With `keep`, which can be a name, it first takes a snapshot of the state that it leaves.
        """
        request = pb.RollbackSandboxRequest(
            request_id=request_id,
            sandbox_id=self.id,
            snapshot=snapshot_key(snapshot),
            keep=isinstance(keep, str) or keep,
            keep_name=keep if isinstance(keep, str) else None,
        )
        response = await self._connection.call(rpc.ROLLBACK_SANDBOX, request)
        return decode(RollbackResult, response, **vars(decode(SandboxInfo, response.sandbox)))

    async def undo(self, *, request_id: str | None = None) -> UndoResult:
        """Rolls back to before the last command. That needs a checkpoint policy, or a snapshot taken just before."""
        request = pb.UndoCommandRequest(request_id=request_id, sandbox_id=self.id)
        response = await self._connection.call(rpc.UNDO_COMMAND, request)
        return decode(UndoResult, response, **vars(decode(SandboxInfo, response.sandbox)))

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[Snapshot]:
        """Rolls back if the block raises, and lets the exception through, with a note of any side effects.

        Its snapshot is deleted afterwards, unless the rollback fails: then it is the only way back.
        It is temporary, so at the latest it goes with the sandbox.
        """
        before = await self.snapshot(temporary=True)

        async def undo(error: BaseException) -> None:
            try:
                if side_effects := (await self.rollback(before)).side_effects:
                    error.add_note(f"the attempt was rolled back, but it had sent data to {side_effects}")
            except SandtreeError as failure:
                # A sandbox that the block destroyed has nothing to undo.
                if failure.reason != "SANDBOX_NOT_FOUND":
                    failure.add_note(f"the attempt was not rolled back to its snapshot, {before.id}")
                    raise
            await self._delete_snapshot(before.id)

        try:
            yield before
        except BaseException as error:
            await runtime.finish(partial(undo, error))
            raise
        await runtime.finish(lambda: self._delete_snapshot(before.id))

    async def fork(
        self,
        count: int = 1,
        *,
        labels: Mapping[str, str] | None = None,
        max_wait: float | None = None,
        request_id: str | None = None,
    ) -> list["AsyncSandbox"]:
        """Makes copies of the sandbox as it is now: all of them, or none. Each must be destroyed by itself.

        On a full host it waits for room, for `max_wait` seconds or as long as the daemon's settings say.
        """
        if count < 0:
            raise InvalidArgumentError(f"can't make {count} forks")
        # On the wire, 0 means 1.
        if count == 0:
            return []

        async def undo(made: pb.ForkSandboxResponse) -> None:
            for child in made.sandboxes:
                await AsyncSandbox(self._connection, child.id).destroy(missing_ok=True)

        request = pb.ForkSandboxRequest(
            request_id=request_id, sandbox_id=self.id, count=count, labels=labels, max_wait=wait(max_wait)
        )
        lease = self._connection.leases.for_forks(self.id)
        ids = [child.id for child in (await self._connection.create(rpc.FORK_SANDBOX, request, undo)).sandboxes]
        if lease and not self._connection.leases.adopt(ids, lease):
            await policies.release(self._connection, dict.fromkeys(ids, lease))
        return [AsyncSandbox(self._connection, id, lifetime_chosen=self._lifetime_chosen) for id in ids]

    async def pause(self) -> SandboxInfo:
        """Snapshots the sandbox and frees its memory. Commands and file calls wake it again."""
        response = await self._connection.call(rpc.PAUSE_SANDBOX, pb.PauseSandboxRequest(sandbox_id=self.id))
        return decode(SandboxInfo, response.sandbox)

    async def resume(self) -> SandboxInfo:
        """Wakes a paused sandbox. A failed or unresponsive one boots on its files, with a `RuntimeWarning`."""
        response = await self._connection.call(rpc.RESUME_SANDBOX, pb.ResumeSandboxRequest(sandbox_id=self.id))
        info = decode(SandboxInfo, response.sandbox)
        if crash := info.crash:
            lost = "its processes" if crash.files_kept else "all that it did since its last snapshot"
            warnings.warn(f"{self.id} had failed ({crash.detail!r}), and has lost {lost}", RuntimeWarning, stacklevel=2)
        return info

    async def logs(self, *, follow: bool = False) -> AsyncGenerator[bytes, None]:
        """The guest's console and the changes of state. The guest chose these bytes: escape them for a terminal."""
        request = pb.ReadSandboxLogRequest(sandbox_id=self.id, follow=follow)
        async with aclosing(self._connection.stream_once(rpc.READ_SANDBOX_LOG, request)) as messages:
            async for message in messages:
                yield message.data

    async def verify_snapshot(self) -> SnapshotVerification:
        """For operators: takes a snapshot, and has the daemon compare it with all of the VM's memory."""
        request = pb.VerifySnapshotRequest(sandbox_id=self.id)
        return decode(SnapshotVerification, await self._connection.call_once(rpc.VERIFY_SNAPSHOT, request))

    async def _delete_snapshot(self, id: str) -> None:
        await self._connection.delete(rpc.DELETE_SNAPSHOT, pb.DeleteSnapshotRequest(snapshot=id), missing_ok=True)
