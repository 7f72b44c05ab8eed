"""Makes the common calls of whichever `e2b` is installed. Usage: e2b_tour.py VERSION [INTERPRETER_VERSION]"""

import sys
import uuid
from importlib.metadata import version

import e2b
from loopback import DIALLED

LONG = 3600


def use_a_sandbox() -> None:
    metadata = {"tour": uuid.uuid4().hex}
    made = e2b.Sandbox.create(timeout=LONG, metadata=metadata, envs={"PATH": "/own:/usr/bin"})
    made.files.write("note", "kept")
    made.beta_pause()
    sandbox = e2b.Sandbox.connect(made.sandbox_id, timeout=LONG)
    assert sandbox.is_running()
    assert sandbox.commands.run("cat note; echo $PATH").stdout == "kept/own:/usr/bin\n"
    assert (sandbox.files.read("note"), "note" in [each.name for each in sandbox.files.list(".")]) == ("kept", True)
    cat = sandbox.commands.run("head -n1", background=True, stdin=True)
    sandbox.commands.send_stdin(cat.pid, "line\n")
    assert cat.wait().stdout == "line\n"
    sandbox.set_timeout(LONG)
    [listed] = e2b.Sandbox.list(e2b.SandboxQuery(metadata=metadata)).next_items()
    assert listed.sandbox_id == sandbox.get_info().sandbox_id == made.sandbox_id
    assert sandbox.kill()


def build_a_template() -> None:
    name = f"t{uuid.uuid4().hex}"
    template = e2b.Template().from_template("base").set_envs({"PATH": "/built:/usr/bin"}).run_cmd("echo $PATH >seen")
    start = template.set_start_cmd("echo $PATH >started; sleep 1000", "test -s started")
    e2b.Template.build(start, alias=name)
    with e2b.Sandbox.create(name) as sandbox:
        assert sandbox.commands.run("cat seen started; echo $PATH").stdout == "/built:/usr/bin\n" * 3


def run_code() -> None:
    import e2b_code_interpreter

    assert version("e2b-code-interpreter") == sys.argv[2]
    with e2b_code_interpreter.Sandbox.create(timeout=LONG, request_timeout=LONG) as sandbox:
        context = sandbox.create_code_context()
        assert sandbox.run_code("6 * 7", context=context).text == "42"


if __name__ == "__main__":
    assert version("e2b") == sys.argv[1]
    use_a_sandbox()
    build_a_template()
    if len(sys.argv) > 2:
        run_code()
    assert DIALLED == []
