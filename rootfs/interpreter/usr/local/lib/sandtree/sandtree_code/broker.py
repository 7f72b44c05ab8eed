"""Holds one user's contexts, and serves `sandtree-code`, each call on a thread."""

import os
import socket
import struct
import threading
import time
from contextlib import suppress

from . import request as requests
from .cell import Cell
from .contexts import Contexts
from .output import Output
from .request import Refusal, Request


def serve(descriptor: int) -> None:
    listener, contexts = socket.socket(fileno=descriptor), Contexts()
    os.chdir("/")
    while True:
        try:
            link, _ = listener.accept()
            threading.Thread(target=_attend, args=(link, contexts), daemon=True).start()
        except (OSError, RuntimeError):
            # Out of descriptors or threads, which the contexts should outlive.
            time.sleep(0.1)


def _attend(link: socket.socket, contexts: Contexts) -> None:
    with link, suppress(OSError):
        _, user, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.getuid():
            return
        # `socket.recv_fds` drops its flags.
        size, rights, _, _ = link.recvmsg(4, socket.CMSG_LEN(8), socket.MSG_CMSG_CLOEXEC)
        if not rights:
            return
        source, sink = struct.unpack("2i", rights[0][2])
        output, code = Output(sink), 1
        try:
            request = requests.read(link, int.from_bytes(size, "big"), source, output)
            request.watch(link)
            code = _answer(request, contexts)
        except Refusal as refusal:
            output.finish("refused", {"reason": refusal.reason, "message": str(refusal)})
        except Exception as error:
            output.finish("refused", {"reason": "INTERPRETER_FAILED", "message": f"the interpreter failed: {error!r}"})
        finally:
            os.close(source)
        link.send(bytes([code]))
        link.shutdown(socket.SHUT_RDWR)


def _answer(request: Request, contexts: Contexts) -> int:
    match request.verb:
        case "run" | "create" | "prepare":
            return _use(request, contexts)
        case "list":
            request.output.finish("contexts", contexts.describe())
        case "restart":
            context = contexts.find(request.context)
            context.stop()
            context.start(request)
            request.output.finish("contexts", [context.describe()])
        case "delete":
            contexts.delete(contexts.find(request.context))
            request.output.finish("contexts", [])
        case verb:
            raise Refusal("INVALID_ARGUMENT", f"this sandbox's interpreter is too old for {verb!r}")
    return 0


def _use(request: Request, contexts: Contexts) -> int:
    if request.verb == "prepare":
        request.env["SANDTREE_WARM"] = "1"
    context, is_new = contexts.choose(request)
    try:
        if request.verb != "run":
            context.start(request)
            request.output.finish("contexts", [context.describe()])
            return 0
        end = Cell(request, context).run()
    except Exception:
        if is_new:
            contexts.delete(context)
        raise
    if not context.name:
        context.stop()
    request.output.finish("end", end)
    return int(end["exit_code"])
