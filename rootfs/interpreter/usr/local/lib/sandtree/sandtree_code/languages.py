"""Which driver runs each language."""

import os
from collections.abc import Mapping

HERE = os.path.dirname(os.path.abspath(__file__))
COMPILED = ("go", "rust", "java", "cpp")
STATEFUL = ("python", "javascript", "typescript", "bash", "sql")


def python_module(name: str, *arguments: str, isolated: bool = True) -> list[str]:
    """A command that no file in the working folder, such as a `random.py`, can mislead."""
    start = f"import sys; sys.path.append({os.path.dirname(HERE)!r}); from sandtree_code.{name} import main; main()"
    return ["/usr/bin/python3", "-IB" if isolated else "-PB", "-c", start, *arguments]


def driver(language: str, env: Mapping[str, str]) -> list[str]:
    if language in COMPILED:
        return python_module("drivers.compiled", language)
    if language in ("javascript", "typescript"):
        # Those checks abort Node.js when a time-out ends a timer's callback.
        return ["node", "--no-force-async-hooks-checks", f"{HERE}/drivers/node/main.js", language]
    if language == "bash":
        return ["bash", f"{HERE}/drivers/bash.sh"]
    if language == "sql":
        return python_module("drivers.postgres" if env.get("SANDTREE_DATABASE") == "postgres" else "drivers.sqlite")
    return python_module("drivers.python", isolated=False)


def missing(language: str) -> str:
    template = {"javascript": "node", "typescript": "node"}.get(language, language)
    return f"this sandbox can't run {language}; create one from the template {template}"
