"""Starts the kernel, and feeds it the broker's requests."""

import asyncio
import atexit
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from typing import Any

import zmq
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from traitlets import Type
from traitlets.config import Config

from .. import channel
from . import seeds
from .shell import Shell

#: Whatever the first cell, table, plot and error would have to load.
WARM_UP = """
def _():
    import matplotlib.pyplot, pandas
    format = get_ipython().display_formatter.format
    format(pandas.DataFrame({"a": [1.5], "b": ["b"]}).describe())
    format(matplotlib.pyplot.plot([0, 1])[0].figure)
    matplotlib.pyplot.close("all")
try:
    _()
finally:
    del _
1 / 0
"""
_input, _run = input, asyncio.run
_own_threads: list[threading.Thread] = []


class Kernel(IPythonKernel):
    shell_class = Type(Shell)

    raw_input = staticmethod(_input)

    async def do_execute(self, code: str, silent: bool, store_history: bool = True, **_: object) -> dict[str, str]:
        """Always answers, even for an error that can't be put into words. The shell has the outcome."""
        try:
            await super().do_execute(code, silent, store_history)
        except Exception as error:
            self.shell.outcome = self.shell.outcome or ({"name": type(error).__name__, "message": str(error)}, None)
        return {"status": "ok"}

    def getpass(self, prompt: str = "", stream: object = None) -> str:
        return _input(prompt)

    def pre_handler_hook(self) -> None:
        """The shell lets interrupts in, and only where they can't break the kernel."""

    def post_handler_hook(self) -> None:
        pass


def run_in_own_loop(*arguments: Any, **options: Any) -> Any:
    """`asyncio.run`, which scripts call, and which would refuse to because the kernel's loop is running."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        return _run(*arguments, **options)
    finally:
        asyncio._set_running_loop(outer)
        if outer:
            asyncio.set_event_loop(outer)


def end_script() -> None:
    """What Python does after a script's last line. The kernel's own threads were there before it."""
    for hook in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        hook()
    while running := [each for each in threading.enumerate() if not each.daemon and each not in _own_threads]:
        running[0].join()
    atexit._run_exitfuncs()


def feed(app: IPKernelApp, folder: str) -> None:
    link = zmq.Context().socket(zmq.DEALER)
    link.connect(f"ipc://{app.ip}-{app.shell_port}")

    def execute(code: str, silent: bool) -> None:
        app.session.send(link, "execute_request", {"code": code, "silent": silent})
        link.recv_multipart()

    try:
        execute(WARM_UP if os.environ.pop("SANDTREE_WARM", None) else "", silent=True)
        shutil.rmtree(folder)
        for request in channel.requests():
            request.apply_env()
            seeds.check()
            sys.stdin = open(0, closefd=False)  # noqa: SIM115
            app.shell.outcome = None
            if is_script := "SANDTREE_SCRIPT" in os.environ:
                app.shell.user_ns["__file__"] = os.path.abspath("main.py")
                _own_threads[:] = threading.enumerate()
                atexit._clear()
            execute(request.code, silent=False)
            if is_script and app.shell.outcome in (None, (None, 0)):
                execute(f"__import__('sys').modules[{__name__!r}].end_script()", silent=False)
            channel.done(*app.shell.outcome or ())
    except BaseException:
        traceback.print_exc()
    # The broker has gone, or the code has closed our pipes.
    os.killpg(0, signal.SIGKILL)


def start() -> None:
    folder = tempfile.mkdtemp(dir="/dev/shm")
    app = IPKernelApp.instance(
        config=Config(HistoryManager={"enabled": False}, InteractiveShell={"xmode": "Plain", "colors": "NoColor"}),
        kernel_class=Kernel,
        transport="ipc",
        ip=f"{folder}/kernel",
        connection_file=f"{folder}/kernel.json",
        # Output goes straight to its descriptors: so it keeps its place among that of children, and outlives a crash.
        outstream_class=None,
        quiet=False,
        capture_fd_output=False,
    )
    app.initialize([])
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.argv, sys.dont_write_bytecode = [""], False
    asyncio.run = run_in_own_loop
    app.shell.user_ns.update(exit=sys.exit, quit=sys.exit)
    warnings.filterwarnings("ignore", "To exit: use")
    seeds.watch()
    threading.Thread(target=feed, args=(app, folder), name="sandtree", daemon=True).start()
    app.start()
