"""The guest's broker with its Bash and SQLite drivers, which need no VM."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

PROGRAM = Path(__file__).parents[2] / "rootfs/interpreter/usr/local/bin/sandtree-code"


class Interpreter:
    def __init__(self, folder, socket):
        self.folder = folder
        self.env = {"PATH": "/usr/bin:/bin", "HOME": str(folder), "SANDTREE_CODE_SOCKET": socket}
        self.broker = subprocess.Popen([PROGRAM, "serve"], env=self.env)
        until(lambda: socket in Path("/proc/net/unix").read_text())

    def start(self, code="", language="bash", stdin=b"", env=None, **request):
        head = {"language": language, "cwd": str(self.folder), "code_bytes": len(code.encode()), **request}
        with open(os.memfd_create("request"), "w+b") as file:
            file.write(json.dumps(head).encode() + b"\n" + code.encode() + stdin)
            file.seek(0)
            return subprocess.Popen([PROGRAM, "run"], stdin=file, stdout=subprocess.PIPE, env=self.env | (env or {}))

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options))

    def ask(self, verb, context="", **options):
        return self.run(verb=verb, context=context, **options)

    def busy(self, **options):
        client = self.start("echo begun; sleep 1000", **options)
        assert json.loads(client.stdout.readline()) == {"stdout": "begun\n"}
        return client


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def finish(client):
    raw = client.communicate(timeout=120)[0]
    events = [json.loads(line) for line in raw.splitlines() if line]
    of = lambda kind: [event[kind] for event in events if kind in event]  # noqa: E731
    end = events[-1].get("end", {})
    assert client.returncode == end.get("exit_code", int("refused" in events[-1]))
    streams = {"stdout": "".join(of("stdout")), "stderr": "".join(of("stderr"))}
    return SimpleNamespace(raw=raw, results=of("result"), **streams, **events[-1], **{"context_lost": False, **end})


@pytest.fixture
def code(tmp_path, unique):
    interpreter = Interpreter(tmp_path, unique)
    yield interpreter
    interpreter.broker.kill()
    interpreter.broker.wait()


def test_bash_keeps_variables_functions_and_its_folder_in_each_context(code):
    code.run("declare -A m=([a]=1); x=2; f() { echo f; }; cd /usr")
    assert code.run('echo "${m[a]} $x $(f) $PWD"').stdout == "1 2 f /usr\n"
    other = code.run('echo "[$x] $PWD"; echo oops >&2', context="other")
    assert (other.stdout, other.stderr, other.execution_count) == (f"[] {code.folder}\n", "oops\n", 1)


@pytest.mark.parametrize(
    ("cell", "stdout", "exit_code", "line"),
    [
        ("echo a\nexit 3\necho b", "a\n", 3, 2),
        ("f() { for i in 1 2; do exit 4; echo in; done; }\nf\necho b", "", 4, 1),
        ("exit 0; echo b", "", 0, None),
        ("(exit 5); echo $?; echo $(exit 6; echo no)", "5\n\n", 0, None),
        ("set -euo pipefail\necho a\nfalse\necho b", "a\n", 1, 3),
        ("set -e\nf() {\nls /none\necho in\n}\nf\necho b", "", 2, 3),
        ("set -e; false || true; if false; then :; fi; (false; echo no) || echo b", "no\n", 0, None),
        ("false\necho a", "a\n", 0, None),
        ("echo a\nno-such-program", "a\n", 127, 2),
        ("break; echo b", "", 0, None),
        ("exec 3>/dev/null 4>/dev/null; ls /proc/self/fd | grep -c '^6[12]'; true", "0\n", 0, None),
        ("", "", 0, None),
    ],
)
def test_a_bash_cell_ends_as_a_script_would_and_the_shell_lives(code, cell, stdout, exit_code, line):
    code.run("kept=yes")
    ran = code.run(cell)
    assert (ran.stdout, ran.exit_code, ran.end.get("error", {}).get("line")) == (stdout, exit_code, line)
    after = code.run("false; echo $kept$unset")
    assert (after.stdout, after.stderr) == ("yes\n", "")


def test_input_and_variables_belong_to_one_cell(code):
    first = code.run('read -r a; echo "$a $K"', stdin=b"one\ntwo\n", env={"K": "$(x) 'y'\n="})
    assert first.stdout == "one $(x) 'y'\n=\n"
    assert code.run('cat; echo "[$K]"').stdout == "[]\n"


@pytest.mark.parametrize("cell", ["sleep 1000", "while :; do :; done", "f() { while :; do sleep 1; done; }; f"])
def test_a_time_out_ends_the_cell_and_keeps_the_context(code, cell):
    code.run("kept=yes")
    ran = code.run(f"{cell}; echo after", timeout=0.3)
    assert (ran.status, ran.error["name"], ran.exit_code, ran.stdout) == ("TIMED_OUT", "Timeout", 124, "")
    assert code.run("echo $kept").stdout == "yes\n"


def test_code_that_will_not_stop_loses_its_context(code):
    code.run("kept=yes")
    client = code.start("trap '' INT; echo deaf; sleep 1000", pace=0.1)
    client.stdout.readline()
    client.send_signal(signal.SIGINT)
    ran = finish(client)
    assert (ran.status, ran.context_lost) == ("INTERRUPTED", True)
    assert code.run("echo [$kept]").stdout == "[]\n"


def test_cells_take_turns_and_a_time_out_counts_the_wait(code):
    first = code.busy()
    late = code.run("touch ran", timeout=0.1)
    assert (late.status, "never began" in late.error["message"]) == ("TIMED_OUT", True)
    assert [context["busy"] for context in code.ask("list").contexts] == [True]
    second = code.start("echo second")
    first.send_signal(signal.SIGINT)
    assert (finish(first).status, finish(second).stdout) == ("INTERRUPTED", "second\n")
    assert not (code.folder / "ran").exists()


def test_killing_the_command_interrupts_its_cell(code):
    client = code.busy()
    client.kill()
    client.communicate()
    assert code.run("echo free").execution_count == 2


def test_a_crash_is_reported_once_and_the_context_starts_again(code):
    crashed = code.run("kept=yes; echo last words; kill -SEGV $$")
    assert (crashed.status, crashed.exit_code, crashed.context_lost) == ("CRASHED", 139, True)
    assert (crashed.stdout, crashed.error["name"]) == ("last words\n", "ContextCrashed")
    again = code.run("echo $kept$$")
    assert (again.execution_count, again.context_restarted) == (1, False)
    os.kill(int(again.stdout), signal.SIGKILL)
    until(lambda: code.ask("list").contexts[0]["pid"] == 0)
    assert code.run("true").context_restarted


def test_a_killed_broker_is_reported_and_replaced(code):
    client = code.start("echo begun; while kill -0 $PPID; do sleep 0.01; done")
    client.stdout.readline()
    code.broker.kill()
    assert finish(client).status == "CRASHED"
    code.broker.wait()
    os.kill(int(code.run("echo $PPID").stdout), signal.SIGKILL)


def test_contexts_are_made_restarted_and_deleted(code):
    assert code.ask("create", "a", cwd="/usr").contexts == code.ask("create", "a", cwd="/usr").contexts
    assert code.run("x=1; pwd", language="", context="a").stdout == "/usr\n"
    running = code.busy(context="a")
    assert code.ask("restart", "a").contexts[0]["execution_count"] == 0
    assert finish(running).context_lost
    assert code.run("echo [$x] $PWD", context="a").stdout == "[] /usr\n"
    code.ask("delete", "a")
    assert code.ask("list").contexts == []


def test_refusals_name_their_cause_and_leave_no_context(code):
    code.ask("create", "a")
    for reason, request in [
        ("NAME_TAKEN", {"verb": "create", "context": "a", "cwd": "/"}),
        ("NAME_TAKEN", {"context": "a", "language": "sql"}),
        ("NAME_TAKEN", {"context": "sql"}),
        ("CONTEXT_NOT_FOUND", {"verb": "restart", "context": "b"}),
        ("CONTEXT_NOT_FOUND", {"verb": "delete", "context": "b"}),
        ("BAD_WORKING_FOLDER", {"cwd": "/none"}),
        ("LANGUAGE_MISSING", {"language": "javascript", "env": {"PATH": "/none"}}),
        ("LANGUAGE_MISSING", {"language": "later"}),
        ("INVALID_ARGUMENT", {"language": "go", "context": "b"}),
        ("INVALID_ARGUMENT", {"code": "a\0b"}),
        ("INVALID_ARGUMENT", {"verb": "later"}),
    ]:
        assert code.run(**request).refused["reason"] == reason, request
    assert [context["name"] for context in code.ask("list").contexts] == ["a"]


def test_a_sandbox_has_at_most_64_contexts(code):
    for number in range(64):
        assert code.ask("create", f"c{number}").contexts
    assert code.ask("create", "more").refused["reason"] == "LIMIT_REACHED"


def stuck(code, program):
    """A PATH on which `program` never ends."""
    (code.folder / program).write_text("#!/bin/sh\nexec sleep 1000\n")
    (code.folder / program).chmod(0o755)
    return {"PATH": f"{code.folder}:/usr/bin:/bin"}


def test_a_context_that_never_starts_is_given_up(code):
    refused = code.run(env=stuck(code, "bash"), pace=0.005).refused
    assert (refused["reason"], "took too long" in refused["message"]) == ("INTERPRETER_FAILED", True)
    assert code.run("echo sound").stdout == "sound\n"


def test_a_compilation_has_its_own_time_out(code):
    ran = code.run("fn main() {}", "rust", env=stuck(code, "rustc"), pace=0.05, timeout=3)
    assert (ran.status, ran.error["message"].startswith("the cell took too long to compile")) == ("TIMED_OUT", True)


def test_a_flood_is_cut_and_bytes_become_text(code):
    flood = code.run("head -c 20000000 /dev/zero")
    assert (flood.status, flood.truncated, flood.stdout_truncated) == ("OK", True, True)
    assert 10 << 20 < len(flood.raw) < 12 << 20
    assert flood.stdout.lstrip("\0") == "\n[the rest of this output was dropped, since there was too much]\n"
    assert code.run(r"printf 'a\xff\xc3'; sleep 0.05; printf '\xa9\xc3'").stdout == "a\ufffdé\ufffd"


def test_a_flood_of_one_stream_leaves_room_for_the_other(code):
    ran = code.run("head -c 20000000 /dev/zero >&2; echo answer")
    assert (ran.stdout, ran.truncated, ran.stdout_truncated) == ("answer\n", True, False)


def test_a_cell_keeps_its_main_result_however_much_it_gives_before(code):
    ran = code.run("select hex(zeroblob(1000000));" * 10 + "select hex(zeroblob(1500000))", "sql")
    last = ran.results[-1]
    assert (last["main"], last["table"]["rows"] == [["0" * 3_000_000]], ran.truncated) == (True, True, True)
    assert len(ran.raw) < 16 << 20


def test_a_value_too_large_to_read_still_gives_a_main_result(code):
    [result] = code.run("select hex(zeroblob(40000000))", "sql").results
    assert result == {"main": True, "text": "[this value was too large to show]"}


def test_what_runs_in_the_background_neither_blocks_nor_holds_a_cell(code):
    code.run("(until [ -e go ]; do sleep 0.01; done; head -c 1000000 /dev/zero; touch done) &")
    (code.folder / "go").touch()
    until((code.folder / "done").exists)
    assert code.run("#" * 900_000 + "\necho $?").stdout.lstrip("\0") == "0\n"


def test_sql_keeps_its_tables_and_gives_typed_rows(code):
    trigger = "create trigger g after insert on t begin insert into log values ('a;b'); end;"
    code.run(f"create table t(a, b); create table log(line); -- c;\n{trigger}", "sql")
    ran = code.run("insert into t values (1, 0.5), (null, x'ff'); select * from log; select * from t; -- end", "sql")
    assert [result["main"] for result in ran.results] == [False, True]
    assert ran.results[0]["table"]["rows"] == [["a;b"], ["a;b"]]
    table = {"columns": ["a", "b"], "rows": [[1, 0.5], [None, "\\xff"]], "total_rows": 2, "total_columns": 2}
    assert (ran.results[1]["table"], ran.results[1]["text"]) == (table, "a     b\n1     0.5\nNULL  \\xff")


def test_sql_names_the_failed_statement_and_outlives_a_time_out(code):
    failed = code.run("create table t(a);\n\n/* two\nlines */ select nothing_here\nfrom t;\ndrop table t", "sql")
    assert (failed.status, failed.error["name"], failed.error["line"]) == ("FAILED", "OperationalError", 4)
    endless = "with recursive n(i) as (select 1 union all select i + 1 from n) select * from n"
    assert code.run(endless, "sql", timeout=0.2).status == "TIMED_OUT"
    assert code.run("select count(*) from t", "sql").results[0]["table"]["rows"] == [[0]]


def test_a_large_result_is_cut_to_fit(code):
    rows = "with recursive n(i) as (select 1 union all select i + 1 from n limit 1500) select {} from n"
    many = code.run(rows.format("i"), "sql")
    table = many.results[0]["table"]
    assert (len(table["rows"]), table["total_rows"], many.truncated) == (1000, 1500, False)
    wide = code.run(rows.format("hex(zeroblob(5000))"), "sql")
    assert (len(wide.results[0]["table"]["rows"]), wide.truncated) == (250, True)
    assert max(map(len, wide.raw.splitlines())) < 3 << 20
