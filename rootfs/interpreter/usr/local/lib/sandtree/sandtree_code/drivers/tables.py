"""Rows, as a result."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice

ROWS, COLUMNS = 1000, 200
TEXT_ROWS, TEXT_WIDTH = 60, 80

Value = None | bool | int | float | str


def value(thing: object) -> Value:
    if isinstance(thing, float):
        # JSON has no word for these.
        return thing if math.isfinite(thing) else None if math.isnan(thing) else str(thing)
    if isinstance(thing, int) and not -(2**63) <= thing < 2**63:
        return str(thing)
    if isinstance(thing, bytes | memoryview):
        return "\\x" + thing.hex()
    return thing if thing is None or isinstance(thing, int | str) else str(thing)


def table(columns: Sequence[object], rows: Iterable[Iterable[object]], total_rows: int) -> dict[str, object]:
    return {
        "columns": [str(name) for name in columns[:COLUMNS]],
        "rows": [[value(thing) for thing in islice(row, COLUMNS)] for row in islice(rows, ROWS)],
        "total_rows": total_rows,
        "total_columns": len(columns),
    }


def query_result(columns: Sequence[str], rows: Iterable[Sequence[object]], main: bool) -> dict[str, object]:
    """Reads all of `rows`, to count them, and keeps the first."""
    rows = iter(rows)
    kept = list(islice(rows, ROWS))
    total = len(kept) + sum(1 for _ in rows)
    lines = [[_shown(thing) for thing in row[:COLUMNS]] for row in [columns, *kept[:TEXT_ROWS]]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if total > TEXT_ROWS:
        text.append(f"[{total} rows]")
    return {"main": main, "text": "\n".join(text), "table": table(columns, kept, total)}


def _shown(thing: object) -> str:
    text = "NULL" if thing is None else str(value(thing)).replace("\n", "\\n")
    return text if len(text) <= TEXT_WIDTH else text[: TEXT_WIDTH - 1] + "…"
