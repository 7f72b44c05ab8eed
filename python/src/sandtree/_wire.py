"""Between the protocol's messages and the dataclasses of `types`, field by field and by name."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from types import UnionType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from sandtree.errors import InvalidArgumentError
from sandtree.types import Snapshot

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Q = TypeVar("Q", bound=Message)
A = TypeVar("A", bound=Message)
D = TypeVar("D", bound="DataclassInstance")

_MAX_SECONDS = 10**9


@dataclasses.dataclass(frozen=True)
class Rpc(Generic[Q, A]):
    path: str
    request: type[Q]
    response: type[A]


def snapshot_key(snapshot: Snapshot | str) -> str:
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot


def duration(seconds: float | None) -> Duration | None:
    """On the wire zero is no limit, so infinity becomes zero and nothing else is rounded down to it."""
    if seconds is None:
        return None
    if not (0 <= seconds <= _MAX_SECONDS or seconds == math.inf):
        raise InvalidArgumentError(f"{seconds} is no duration: give 0 to {_MAX_SECONDS} seconds")
    whole, nanos = divmod(0 if seconds == math.inf else math.ceil(seconds * 1e9), 10**9)
    return Duration(seconds=whole, nanos=nanos)


def wait(seconds: float | None) -> Duration | None:
    """Here zero on the wire is no wait at all."""
    if seconds == math.inf:
        raise InvalidArgumentError("a wait has to end: give a number of seconds")
    return duration(seconds)


def timestamp(time: datetime | None) -> Timestamp | None:
    """A time with no zone is local, as everywhere in Python."""
    if time is None:
        return None
    stamp = Timestamp()
    stamp.FromDatetime(time.astimezone(UTC))
    return stamp


def port_number(port: int, *, lowest: int = 1) -> int:
    if not lowest <= port <= 65_535:
        raise InvalidArgumentError(f"{port} is no port: give {lowest} to 65535")
    return port


def strings(values: Sequence[str], what: str) -> list[str]:
    """A string is a sequence of strings too, but nobody means its letters."""
    if isinstance(values, str):
        raise InvalidArgumentError(f"{what} takes a list, such as [{values!r}]")
    return list(values)


def enum_name(enum: Any, value: str, what: str) -> str:
    prefix = enum_prefix(enum.name)
    if prefix + value.upper() not in enum.values_by_name:
        known = ", ".join(known.name.removeprefix(prefix).lower() for known in enum.values[1:])
        raise InvalidArgumentError(f"{what} is one of {known}, not {str(value)!r}")
    return prefix + value.upper()


def decode(kind: type[D], message: Message, /, **values: Any) -> D:
    """`values` are for the fields that come from elsewhere."""
    fields = message.DESCRIPTOR.fields_by_name
    for name, hint in _hints(kind).items():
        if name in values:
            continue
        if isinstance(hint, UnionType):
            if not message.HasField(name):
                values[name] = None
                continue
            hint = get_args(hint)[0]
        values[name] = _decode_value(hint, getattr(message, name), fields[name].enum_type)
    return kind(**values)


def encode(kind: type[Q], value: "DataclassInstance") -> Q:
    return kind(**_encode_fields(value, kind.DESCRIPTOR))


_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def enum_prefix(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", name).upper() + "_"


def _decode_value(hint: Any, value: Any, enum: Any) -> Any:
    if get_origin(hint) is list:
        return [_decode_value(get_args(hint)[0], item, enum) for item in value]
    if get_origin(hint) is dict:
        return dict(sorted(value.items()))
    if isinstance(value, Duration):
        return value.seconds + value.nanos / 1e9
    if hint is datetime:
        # A file's time can be any number, and one odd file must not break a listing.
        with suppress(ValueError, OverflowError, OSError):
            return datetime.fromtimestamp(value.seconds, UTC).replace(microsecond=value.nanos // 1000)
        return (datetime.max if value.seconds > 0 else datetime.min).replace(tzinfo=UTC)
    if isinstance(value, Message):
        return decode(hint, value)
    if enum is not None:
        with suppress(KeyError):
            return hint[enum.values_by_number[value].name.removeprefix(enum_prefix(enum.name))]
        return hint.UNSPECIFIED
    return value


def _encode_fields(value: Any, descriptor: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(value))
    return {name: _encode_value(getattr(value, name), descriptor.fields_by_name[name]) for name in names}


def _encode_value(value: Any, field: Any) -> Any:
    if isinstance(value, list):
        return [_encode_value(item, field) for item in value]
    if dataclasses.is_dataclass(value):
        return _encode_fields(value, field.message_type)
    if field.enum_type is not None and isinstance(value, str):
        return enum_name(field.enum_type, value, field.name)
    if field.message_type is not None and field.message_type.full_name == Duration.DESCRIPTOR.full_name:
        return duration(value)
    if isinstance(value, int) and value < 0:
        raise InvalidArgumentError(f"{field.name} can't be {value}")
    return value
