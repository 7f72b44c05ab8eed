"""How each compiled language is built and run, and how its failures read."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Plan:
    #: The name of the file that gets the code.
    source: str
    compile: list[str]
    run: list[str]
    #: Finds the compiler's first error: its `message`, and its `line` if it is in the source.
    compile_error: str
    #: Finds the `message` with which the runtime ends a program.
    last_words: str
    #: Finds the source's `line` in those words or after them.
    frame: str
    compiler_env: dict[str, str] = field(default_factory=dict)


def go(code: str, folder: str) -> Plan:
    build = ["go", "build", f"-gcflags=-trimpath={folder}", "-ldflags=-s -w", "-buildmode=exe", "-o", f"{folder}/main"]
    return Plan(
        source="main.go",
        compile=[*build, f"{folder}/main.go"],
        run=[f"{folder}/main"],
        compile_error=r"^(?:\S*/)?main\.go:(?P<line>\d+)(?::\d+)?: (?P<message>.+)",
        last_words=r"^(?P<message>(?:panic|fatal error): .+)",
        frame=r"^\tmain\.go:(?P<line>\d+)",
        compiler_env={
            # The usual cache is in the home folder, which is also the usual working folder.
            "GOCACHE": os.environ.get("GOCACHE", f"/var/tmp/go-build-{os.getuid()}"),
            "GODEBUG": "installgoroot=all",
        },
    )


def rust(code: str, folder: str) -> Plan:
    options = ["--edition=2024", "-Copt-level=1", "-Cdebug-assertions", "-Cstrip=debuginfo"]
    return Plan(
        source="main.rs",
        compile=["rustc", *options, f"--remap-path-prefix={folder}=", "-o", f"{folder}/main", f"{folder}/main.rs"],
        run=[f"{folder}/main"],
        compile_error=r"^error(?:\[\w+\])?: (?P<message>.+)(?:\n *--> main\.rs:(?P<line>\d+))?",
        last_words=r"^(?:thread '.*' (?=panicked at |has overflowed)|(?=Error: ))(?P<message>panicked at .+\n.*|.+)",
        frame=r"panicked at main\.rs:(?P<line>\d+)",
    )


def cpp(code: str, folder: str) -> Plan:
    options = ["-std=gnu++23", "-O2", "-pipe", "-pthread", "-iquote", ".", f"-fmacro-prefix-map={folder}/="]
    return Plan(
        source="main.cpp",
        compile=["g++", *options, "-o", f"{folder}/main", f"{folder}/main.cpp"],
        # Or what it prints would come only at its end, and not at all after a crash.
        run=["stdbuf", "-oL", f"{folder}/main"],
        compile_error=r"^(?:main\.cpp:(?P<line>\d+):\d+|.*?): (?:(?:fatal )?error: |(?=undefined ref))(?P<message>.+)",
        last_words=r"^(?P<message>terminate called .+(?:\n +what\(\): .*)?|main: .+ Assertion .+)",
        frame=r"^main: main\.cpp:(?P<line>\d+)",
    )


def java(code: str, folder: str) -> Plan:
    public, main = java_classes(code)
    name = re.escape(public)
    path = f"{folder}:{os.environ.get('CLASSPATH', '.')}"
    machine = ["-XX:+UseSerialGC", "-XX:-UsePerfData", "-Dstdout.encoding=UTF-8", "-Dstderr.encoding=UTF-8"]
    quick = ["-XX:TieredStopAtLevel=1", "-XX:SharedArchiveFile=/var/cache/javac.jsa", "-Xlog:disable"]
    javac = ["javac", *(f"-J{option}" for option in machine + quick), "-g", "-proc:none"]
    return Plan(
        source=f"{public}.java",
        compile=[*javac, "-cp", path, "-d", folder, f"{folder}/{public}.java"],
        run=["java", *machine, "-ea", "-cp", path, main],
        compile_error=rf"^(?:{name}\.java:(?P<line>\d+): |.*?)error: (?P<message>.+)",
        last_words=r'^(?:Exception in thread "main" |Error: )(?P<message>.+)',
        frame=rf"^\tat [^/\s]+\({name}\.java:(?P<line>\d+)\)",
    )


JAVA_TEXT = re.compile(r'''//[^\n]*|/\*.*?\*/|"""(?:\\.|[^\\])*?"""|"(?:\\.|[^\\"])*"|'(?:\\.|[^\\'])*\'''', re.DOTALL)
JAVA_OUTLINE = re.compile(
    r"(?<![\w$.])(?:(?:class|interface|enum|record)\s+(?P<type>[\w$]+)|(?P<main>void\s+main\s*\()|public\b)|[{};]"
)


def java_classes(code: str) -> tuple[str, str]:
    """The name that the file must have, and the full name of the class to run."""
    code = JAVA_TEXT.sub(" ", code)
    first, public, is_public, declared = "", "", False, ""
    around: list[str] = []
    mains: list[str] = []
    for token in JAVA_OUTLINE.finditer(code):
        if token["type"]:
            declared = token["type"]
            first = first or declared
            if is_public and not around:
                public = public or declared
        elif token["main"]:
            mains.append("$".join(around))
        elif token[0] == "{":
            around.append(declared)
        elif token[0] == "}":
            del around[-1:]
        if token[0] in "{};":
            is_public, declared = False, ""
        is_public = is_public or token[0] == "public"
    main = mains[0] if mains and public not in mains else public or first or "Main"
    package = re.search(r"(?<![\w$.])package\s+([\w$.\s]+);", code)
    return public or "Main", f"{''.join(package[1].split())}.{main}" if package else main


#: For each language, its compiler, and its plan for some code and a folder to build it in.
TOOLCHAINS: dict[str, tuple[str, Callable[[str, str], Plan]]] = {
    "go": ("go", go),
    "rust": ("rustc", rust),
    "java": ("javac", java),
    "cpp": ("g++", cpp),
}
