"""A Compose file's YAML, and the variables in its values."""

import io
import os
import re
from collections.abc import Mapping
from typing import Any

import yaml
from dotenv.parser import parse_stream

from sandtree._data import MAX_DOCUMENT_BYTES, read_document
from sandtree.errors import InvalidArgumentError

MAX_MERGED_KEYS = 100_000

_PIECE = re.compile(r"\$\$|\$(?P<bare>[A-Za-z_]\w*)|\$\{(?:(?P<name>[A-Za-z_]\w*)(?P<sign>:?[-+?]|(?=\})))?|\}", re.A)


class _Loader(yaml.SafeLoader):
    """Leaves values as text. YAML 1.1 would make 1.1 of `1.10`, False of `no`, and 60010 of the user `1000:10`."""

    merged = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return tag if tag.endswith((":null", ":merge", ":seq", ":map")) else self.DEFAULT_SCALAR_TAG

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        self.merged += len(node.value)
        if self.merged > MAX_MERGED_KEYS:
            raise ValueError(f"it comes to over {MAX_MERGED_KEYS} keys")


def load(path: str) -> object:
    data = read_document(path)
    try:
        return yaml.load(data, _Loader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(f"it is not valid YAML: {error}") from None


def read_variables(path: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Of a `.env` file. A name with no value takes the one in `variables`, if there is one."""
    try:
        text = read_document(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{path} is not UTF-8") from None
    found: dict[str, str] = {}
    known, left = dict(variables), MAX_DOCUMENT_BYTES
    for line in parse_stream(io.StringIO(text, newline=None)):
        if line.error:
            raise InvalidArgumentError(f"line {line.original.line} of {os.path.basename(path)} is not NAME=VALUE")
        if line.key and (value := variables.get(line.key) if line.value is None else line.value) is not None:
            literal = line.value is None or re.match(r"[^=]*=\s*'", line.original.string)
            found[line.key] = value if literal else fill_in(value, known, left)
            left -= len(found[line.key])
            if line.key not in variables:
                known[line.key] = found[line.key]
    return found


def fill_in(text: str, variables: Mapping[str, str], limit: int = MAX_DOCUMENT_BYTES) -> str:
    """$NAME, ${NAME}, and ${NAME-default}, ${NAME+other} and ${NAME?error}, which after a colon take empty as unset."""
    out: list[str] = []
    # For each open brace: its name, its sign, where its word starts in `out`, and whether the text around it is used.
    braces: list[tuple[str, str, int, bool]] = []
    used, at, size = True, 0, 0
    for piece in _PIECE.finditer(text):
        out.append(text[at : piece.start()])
        at = piece.end()
        if piece["name"]:
            name, sign = piece["name"], piece["sign"]
            braces.append((name, sign, len(out), used))
            is_set = bool(variables.get(name)) if ":" in sign else name in variables
            used = used and bool(sign) and is_set == sign.endswith("+")
            continue
        if piece[0] == "${":
            raise InvalidArgumentError(f"{text[:200]!r} has a ${{ that is not followed by a variable's name")
        if piece[0] == "}" and braces:
            name, sign, start, around = braces.pop()
            word, out[start:] = "".join(out[start:]), []
            if used and sign.endswith("?"):
                raise InvalidArgumentError(f"the variable {name} is needed: {word}")
            out.append(word if used else "" if sign.endswith("+") else variables.get(name, ""))
            used = around
        else:
            out.append(variables.get(piece["bare"], "") if piece["bare"] else piece[0][-1])
        if (size := size + len(out[-1])) > limit:
            raise InvalidArgumentError("its variables come to over 1 MiB")
    if braces:
        raise InvalidArgumentError(f"{text[:200]!r} has a ${{ with no }}")
    return "".join(out) + text[at:]
