"""A back end for LangChain's Deep Agents. It needs the extra `deepagents`."""

from collections.abc import Sequence

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from sandtree import AsyncSandbox, Network, RunResult, Sandbox, errors
from sandtree._async.connection import Connection as AsyncConnection
from sandtree._sync.connection import Connection

__all__ = ["SandtreeBackend"]

# What a model can cause, and so gets to read. Sandtree's own failures are raised.
_MODELS_ERRORS = (errors.WorkloadError, errors.InvalidArgumentError)


class SandtreeBackend(BaseSandbox):
    """Gives an agent a sandbox, which stays the caller's to snapshot and destroy. Its file tools need python3 there.

    `timeout`, in seconds, is for commands that name none. By default they have no limit. A `network` or `secrets` is
    set on the sandbox at once, as by its `update`, and stays afterwards.
    """

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox,
        *,
        timeout: float | None = None,
        network: Network | None = None,
        secrets: Sequence[str] | None = None,
    ) -> None:
        # An agent can be invoked either way. The twin connects only if it is used.
        endpoint, retry_for = sandbox._connection.endpoint, sandbox._connection.retry_for
        if isinstance(sandbox, Sandbox):
            self._sync, self._async = sandbox, AsyncSandbox(AsyncConnection(endpoint, retry_for), sandbox.id)
        else:
            self._sync, self._async = Sandbox(Connection(endpoint, retry_for), sandbox.id), sandbox
        self._timeout = timeout or 0
        if network is not None or secrets is not None:
            self._sync.update(network=network, secrets=secrets)

    @property
    def id(self) -> str:
        return self._sync.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = self._timeout if timeout is None else timeout
        try:
            return _response(self._sync.run(_merged(command), timeout=seconds), seconds)
        except _MODELS_ERRORS as error:
            return ExecuteResponse(str(error), 126)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = self._timeout if timeout is None else timeout
        try:
            return _response(await self._async.run(_merged(command), timeout=seconds), seconds)
        except _MODELS_ERRORS as error:
            return ExecuteResponse(str(error), 126)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [await self._aupload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [await self._adownload(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self._sync.files.write(_absolute(path), content)
        except _MODELS_ERRORS as error:
            return FileUploadResponse(path, _file_error(error))
        return FileUploadResponse(path)

    async def _aupload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            await self._async.files.write(_absolute(path), content)
        except _MODELS_ERRORS as error:
            return FileUploadResponse(path, _file_error(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self._sync.files.read(_absolute(path)))
        except _MODELS_ERRORS as error:
            return FileDownloadResponse(path, error=_file_error(error))

    async def _adownload(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, await self._async.files.read(_absolute(path)))
        except _MODELS_ERRORS as error:
            return FileDownloadResponse(path, error=_file_error(error))


def _merged(command: str) -> str:
    """One pipe keeps the two streams in the order in which they were written."""
    return f"exec 2>&1; {command}"


def _response(result: RunResult, timeout: float) -> ExecuteResponse:
    # A syntax error in the first line is reported before the streams are merged.
    output, is_cut = result.stdout_excerpt + result.stderr, result.stdout_dropped > 0
    if result.timed_out:
        return ExecuteResponse(f"{output}\n[timed out after {timeout} s]", 124, is_cut)
    if result.out_of_memory:
        output += "\n[ran out of memory]"
    return ExecuteResponse(output, result.exit_code, is_cut)


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise errors.InvalidArgumentError("Deep Agents' paths are absolute")
    return path


def _file_error(error: errors.SandtreeError) -> str:
    match error:
        case FileNotFoundError():
            return "file_not_found"
        case PermissionError():
            return "permission_denied"
        case IsADirectoryError():
            return "is_directory"
        case NotADirectoryError() | errors.InvalidArgumentError():
            return "invalid_path"
    return str(error)
