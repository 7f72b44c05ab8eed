"""The plain values that calls take and return. Durations are in seconds, and times are in UTC.

A class that mirrors a message of the protocol has that message's field names, which is all that `_wire` needs.
"""

# ruff: noqa: F403
from .access import *
from .code import *
from .commands import *
from .desktop import *
from .files import *
from .network import *
from .operations import *
from .sandboxes import *
from .search import *
from .templates import *
