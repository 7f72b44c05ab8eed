"""The command line."""

import fcntl
import json
import sys

from Xlib.display import Display
from Xlib.error import ConnectionClosedError, DisplayError

from . import screenshot
from .actions import Actions
from .keyboard import Refused

USAGE = "usage: sandtree-desktop screenshot | input [WORD...] <ACTIONS"
REFUSED = 2


def main(arguments: list[str]) -> int:
    try:
        match arguments:
            case ["screenshot"]:
                sys.stdout.buffer.write(screenshot.take(Display(":0")))
            # The words are for the sandbox's history.
            case ["input", *_]:
                actions = json.load(sys.stdin.buffer)
                with open(__file__) as lock:
                    # Two callers' keys must not mix.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    Actions(Display(":0")).perform(actions)
            case _:
                raise Refused(USAGE)
    except (Refused, json.JSONDecodeError) as error:
        print(error, file=sys.stderr)
        return REFUSED
    except (ConnectionClosedError, DisplayError) as error:
        print(f"{error}; see /run/desktop/screen.log", file=sys.stderr)
        return 1
    return 0
