"""Python. This process is an IPython kernel, and one of its threads is the kernel's client."""

import importlib.util

from .. import channel


def main() -> None:
    if importlib.util.find_spec("ipykernel") is None:
        channel.emit("missing", {})
        return
    from . import kernel

    kernel.start()
