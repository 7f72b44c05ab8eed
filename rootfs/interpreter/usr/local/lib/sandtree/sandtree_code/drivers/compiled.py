"""Compiles one whole program, away from the working folder, and runs it."""

import contextlib
import fcntl
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile

from . import channel
from .toolchains import TOOLCHAINS, Plan

KEPT_BYTES = 64 << 10
#: How long an interrupted program has to end. The broker waits longer, so the build's folder still gets removed.
GRACE_SECONDS = 1


def main() -> None:
    compiler, make_plan = TOOLCHAINS[sys.argv[1]]
    if not shutil.which(compiler):
        channel.emit("missing", {})
        return
    # Not SIG_IGN, which the program would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    request = next(channel.requests(), None)
    if request is None:
        return
    request.apply_env()
    with tempfile.TemporaryDirectory(prefix="sandtree-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        plan = make_plan(request.code, folder)
        try:
            error = build(plan, request.code, folder)
            error, exit_code = (error, 1) if error else run(plan)
        except OSError as failure:
            error, exit_code = {"name": type(failure).__name__, "message": str(failure)}, 1
    channel.done(error, exit_code)


def build(plan: Plan, code: str, folder: str) -> dict[str, object] | None:
    with open(f"{folder}/{plan.source}", "wb") as source:
        source.write(os.fsencode(code))
    channel.emit("clock", False)
    env = {**os.environ, **plan.compiler_env, "TMPDIR": folder}
    with tempfile.TemporaryFile(dir=folder) as log:
        status = wait(subprocess.Popen(plan.compile, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env))[0]
        log.seek(0)
        text = log.read(KEPT_BYTES).decode(errors="replace")
    channel.emit("clock", True)
    text = re.sub(rf"[./]*{re.escape(os.path.relpath(folder))}/|{re.escape(folder)}/", "", text)
    text = text.removeprefix("# command-line-arguments\n")
    if status == 0:
        if text:
            channel.emit("stderr", text)
        return None
    first = re.search(plan.compile_error, text, re.MULTILINE) if status > 0 else None
    if first:
        message, line = first["message"], int(first["line"] or 0)
    else:
        message, line = text.partition("\n")[0] if text and status > 0 else f"the compiler {ending(status)}", 0
    return {"name": "CompileError", "message": message, "line": line, "traceback": text}


def run(plan: Plan) -> tuple[dict[str, object] | None, int]:
    status, stderr = wait(subprocess.Popen(plan.run, stderr=subprocess.PIPE))
    if status == 0:
        return None, 0
    error: dict[str, object] = {"name": "ExitStatus", "message": f"the program {ending(status)}"}
    if said := list(re.finditer(plan.last_words, stderr, re.MULTILINE)):
        traceback = stderr[said[-1].start() :]
        frame = re.search(plan.frame, traceback, re.MULTILINE)
        message = f"{error['message']}: {' '.join(said[-1]['message'].split())}"
        error.update(message=message, line=int(frame["line"]) if frame else 0, traceback=traceback)
    return error, status if status > 0 else 128 - status


def ending(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


def wait(child: subprocess.Popen[bytes]) -> tuple[int, str]:
    """Passes on what it writes to a piped stderr, and gives the end of that. It doesn't wait for its children."""
    ended = os.pidfd_open(child.pid)
    pipes = [child.stderr.fileno()] if child.stderr else []
    kept = b""
    while True:
        ready = select.select([ended, channel.INTERRUPTS, *pipes], [], [])[0]
        if channel.INTERRUPTS in ready:
            channel.interrupted()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_SECONDS)
            child.kill()
        if pipes and pipes[0] in ready:
            # One read empties the pipe, so nothing that the child wrote is left after its end.
            data = os.read(pipes[0], fcntl.fcntl(pipes[0], fcntl.F_GETPIPE_SZ))
            sys.stderr.buffer.write(data)
            sys.stderr.buffer.flush()
            kept = (kept + data)[-KEPT_BYTES:]
            pipes = pipes if data else []
        if ended in ready:
            os.close(ended)
            return child.wait(), kept.decode(errors="replace")
