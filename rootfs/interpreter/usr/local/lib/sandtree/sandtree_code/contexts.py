"""The named contexts of one user."""

from dataclasses import dataclass, field

from . import languages
from .process import Process
from .request import Refusal, Request
from .waiting import Budget, changing

MOST = 64
START_SECONDS = 60


@dataclass(eq=False)
class Context:
    name: str
    language: str
    cwd: str
    #: The template started it, and nobody has asked for it yet.
    spare: bool = False
    deleted: bool = False
    process: Process | None = None
    #: The first is running.
    cells: list[object] = field(default_factory=list)

    def start(self, request: Request) -> Process:
        """Gives a process that is ready, unless the request is interrupted first."""
        with changing():
            if self.deleted:
                raise Refusal("CONTEXT_NOT_FOUND", f"the context {self.name} was deleted")
            if self.process is None or self.process.stopped or self.process.status is not None:
                self.process = Process(self.language, self.cwd, request.env)
            process = self.process
        # The template's build has a deadline of its own.
        limit = None if request.verb == "prepare" else START_SECONDS * request.pace
        Budget(limit).wait(
            lambda: process.ready or process.missing or process.status is not None or request.interrupted
        )
        if process.ready or request.interrupted:
            return process
        if process.stopped:
            return self.start(request)
        why = "it took too long" if process.status is None else f"it ended with {process.status}"
        self.stop()
        if process.missing:
            raise Refusal("LANGUAGE_MISSING", languages.missing(self.language))
        raise Refusal("INTERPRETER_FAILED", f"can't start {self.language}: {why}: {process.complaint.strip()!r}")

    def stop(self) -> None:
        with changing():
            if self.process:
                self.process.stop()
            self.process = None

    def describe(self) -> dict[str, object]:
        alive = self.process if self.process and self.process.status is None else None
        about = {"name": self.name, "language": self.language, "cwd": self.cwd, "busy": bool(self.cells)}
        return {**about, "execution_count": alive.cells if alive else 0, "pid": alive.pid if alive else 0}


class Contexts:
    def __init__(self) -> None:
        self._all: dict[str, Context] = {}

    def describe(self) -> list[dict[str, object]]:
        with changing():
            return [self._all[name].describe() for name in sorted(self._all)]

    def find(self, name: str) -> Context:
        with changing():
            if name not in self._all:
                raise Refusal("CONTEXT_NOT_FOUND", f"there is no context {name}")
            return self._all[name]

    def delete(self, context: Context) -> None:
        with changing():
            context.deleted = True
            context.stop()
            if self._all.get(context.name) is context:
                del self._all[context.name]

    def choose(self, request: Request) -> tuple[Context, bool]:
        """The request's context, and whether it is new. A compiled language gets one that is in no list."""
        with changing():
            language, name = self._names(request)
            if language in languages.COMPILED:
                if request.context or request.verb != "run":
                    raise Refusal("INVALID_ARGUMENT", f"{language} runs whole programs, and has no contexts")
                return Context("", language, request.cwd), True
            if name in languages.STATEFUL + languages.COMPILED and name != language:
                raise Refusal("NAME_TAKEN", f"a context of {language} can't have the name of the language {name}")
            found = self._all.get(name)
            if found and found.spare and found.cwd != request.cwd:
                self.delete(found)
            elif found:
                if found.language != language:
                    raise Refusal("NAME_TAKEN", f"the context {name} runs {found.language}, and not {language}")
                if request.verb == "create" and found.cwd != request.cwd:
                    raise Refusal("NAME_TAKEN", f"the context {name} is there already, in {found.cwd!r}")
                found.spare &= request.verb == "prepare"
                return found, False
            if len(self._all) >= MOST:
                raise Refusal("LIMIT_REACHED", f"a sandbox can have {MOST} contexts; delete one")
            self._all[name] = Context(name, language, request.cwd, spare=request.verb == "prepare")
            return self._all[name], True

    def _names(self, request: Request) -> tuple[str, str]:
        known = languages.STATEFUL + languages.COMPILED
        implied = self._all[request.context].language if request.context in self._all else request.context
        language = request.language or (implied if implied in known else request.env.get("SANDTREE_LANGUAGE", "python"))
        if language not in known:
            raise Refusal("LANGUAGE_MISSING", f"this sandbox's interpreter does not know the language {language!r}")
        return language, request.context or language
