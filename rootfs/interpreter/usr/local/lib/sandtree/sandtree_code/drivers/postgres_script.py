"""Splits PostgreSQL's SQL into statements where psql would, so that each commits on its own."""

import re
from collections.abc import Iterator

TOKEN = re.compile(
    r"""(?P<blank>\s+|--[^\n]*)
    | (?P<comment>/\*)
    | [eE]'(?:[^'\\]|\\.|'')*'? | '[^']*'? | "[^"]*"?
    | (?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?:(?P=tag)|\Z)
    | (?P<word>[^\W\d][\w$]*)
    | .""",
    re.DOTALL | re.VERBOSE,
)
COMMENT_MARK = re.compile(r"/\*|\*/")


def statements(code: str) -> Iterator[tuple[int, str]]:
    """Each with its offset in `code`."""
    start: int | None = None
    position = parentheses = blocks = 0
    previous = ""
    while token := TOKEN.match(code, position):
        position = token.end()
        if token["blank"]:
            continue
        if token["comment"] and (end := _comment_end(code, position)):
            position = end
            continue
        text = token[0].lower()
        if text == ";" and parentheses <= 0 and not blocks:
            if start is not None:
                yield start, code[start:position]
            start, parentheses = None, 0
        elif start is None:
            start = token.start()
        if token["comment"]:
            break
        parentheses += (text == "(") - (text == ")")
        # A function's body between BEGIN ATOMIC and END has semicolons and no quotes.
        if (previous, text) == ("begin", "atomic") or (blocks and text == "case"):
            blocks += 1
        elif blocks and text == "end":
            blocks -= 1
        previous = text
    if start is not None:
        yield start, code[start:]


def _comment_end(code: str, position: int) -> int | None:
    depth = 1
    for mark in COMMENT_MARK.finditer(code, position):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    return None
