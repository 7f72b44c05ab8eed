"""Values, as results."""

import base64
import json
import sys
from contextlib import suppress
from typing import Any

from ipykernel.displayhook import ZMQShellDisplayHook
from ipykernel.zmqshell import ZMQDisplayPublisher
from IPython.core.formatters import DisplayFormatter

from .. import channel, tables

TABLE = "application/vnd.sandtree.table+json"
#: Jupyter has these as bytes or as base64.
BINARY = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


class Formatter(DisplayFormatter):
    def format(self, thing: Any, *arguments: Any, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        forms, metadata = super().format(thing, *arguments, **options)
        pandas = sys.modules.get("pandas")
        if forms and pandas and isinstance(thing, pandas.DataFrame | pandas.Series):
            forms[TABLE] = _table(pandas, thing.to_frame() if thing.ndim == 1 else thing)
        return forms, metadata


class LastValue(ZMQShellDisplayHook):
    def write_format_data(self, forms: dict[str, Any], metadata: object = None) -> None:
        _show(forms, main=True)


class Displayed(ZMQDisplayPublisher):
    def publish(self, data: dict[str, Any], *arguments: object, **options: object) -> None:
        _show(data, main=False)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _show(forms: dict[str, Any], main: bool) -> None:
    text: dict[str, str] = {}
    binary: dict[str, str] = {}
    for kind, data in forms.items():
        if isinstance(data, bytes):
            binary[kind] = base64.b64encode(data).decode()
        elif kind != TABLE:
            (binary if kind in BINARY else text)[kind] = (
                data if isinstance(data, str) else json.dumps(data, default=str)
            )
    plain = text.pop("text/plain", "")
    flush()
    channel.emit("result", {"main": main, "text": plain, "table": forms.get(TABLE), "formats": text, "binary": binary})


def _table(pandas: Any, frame: Any) -> dict[str, object]:
    """The index comes first, unless it only counts the rows."""
    index = frame.index
    counts = index.name is None and index.equals(pandas.RangeIndex(len(index)))
    labels = [] if counts else ["" if name is None else name for name in index.names]
    part = frame.iloc[: tables.ROWS, : tables.COLUMNS]
    columns = [part.index.get_level_values(level) for level in range(len(labels))]
    columns += [part.iloc[:, number] for number in range(part.shape[1])]

    def plain(thing: Any) -> object:
        if pandas.api.types.is_scalar(thing) and pandas.isna(thing):
            return None
        return thing.item() if isinstance(thing, sys.modules["numpy"].generic) else thing

    rows = zip(*(map(plain, column) for column in columns), strict=True)
    return tables.table([*labels, *frame.columns], rows, len(frame))
