"""The code interpreter through the SDK. The end-to-end tests have its slow corners."""

import asyncio
import io
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from support import commands_with, eventually, token

from sandtree import (
    AsyncClient,
    CellStatus,
    Client,
    CodeFailedError,
    CodeOutput,
    EpochEndedError,
    InvalidArgumentError,
    LanguageMissingError,
    NoDesktopError,
    NotFoundError,
    OutputStream,
)

SLEEP = "import time; print('asleep', flush=True); time.sleep(600)"


@pytest.fixture(scope="module")
def python(client):
    with client.create("python") as box:
        yield box


@pytest.fixture
async def apython(python):
    async with AsyncClient() as client:
        yield client.sandbox(python.id)


def assert_interrupted_with_its_state_kept(box, unique):
    """For a cell that began by setting the variable `unique` to 7."""
    assert commands_with(box, unique) == ["exited"]
    assert box.run_code(unique).text == "7"


def test_a_cell_gives_plain_values_to_its_callbacks_and_its_caller(python):
    code = """
import os, sys, pandas
from IPython.display import display
print(input(), os.environ["WORD"])
print("careful", file=sys.stderr)
display({"text/html": "<b>é</b>", "image/png": "iVBORw0KGgo=", "application/json": {"a": [1]}}, raw=True)
pandas.DataFrame({"name": ["a", None], "count": [0, -2], "share": [0.5, None], "good": [True, False]})
"""
    out, err, results = [], [], []
    callbacks = {"on_stdout": out.append, "on_stderr": err.append, "on_result": results.append}
    done = python.run_code(code, "python", env={"WORD": "wörld"}, stdin=io.BytesIO(b"hi\n"), check=True, **callbacks)
    assert (done.stdout, done.stderr) == ("".join(out), "".join(err)) == ("hi wörld\n", "careful\n")
    assert (done.status, done.exit_code, done.error) == ("ok", 0, None)
    assert (done.language, done.context) == ("python", "python")
    assert done.duration > 0 and done.execution_count > 0 and done.command_id == python.commands()[-1].ref.command_id

    assert done.results == results
    shown, frame = results
    assert (shown.html, shown.png, shown.json) == ("<b>é</b>", b"\x89PNG\r\n\x1a\n", {"a": [1]})
    assert (shown.main, shown.table, shown.svg) == (False, None, None)
    assert done.result is frame and done.text == frame.text and "share" in frame.text
    table = frame.table
    assert (table.columns, table.total_rows, table.total_columns) == (["name", "count", "share", "good"], 2, 4)
    # As text, since 0 == False.
    assert str(table.rows) == "[['a', 0, 0.5, True], [None, -2, None, False]]"


def test_code_that_fails_is_a_result_unless_it_is_checked(python):
    with pytest.raises(CodeFailedError, match="line 2: 'ZeroDivisionError: division by zero'") as caught:
        python.run_code("print('first')\n1 / 0", check=True)
    failed = caught.value.execution
    assert (failed.ok, failed.status, failed.stdout, failed.text) == (False, CellStatus.FAILED, "first\n", None)
    assert "1 / 0" in failed.error.traceback
    late = python.run_code(SLEEP, timeout=0.2)
    assert (late.status, late.exit_code) == (CellStatus.TIMED_OUT, 124)


async def test_a_context_is_made_used_restarted_and_deleted(apython, unique):
    made = await apython.create_context(unique, "bash", cwd="/tmp")
    assert (made.name, made.language, made.cwd, made.busy) == (unique, "bash", "/tmp", False)
    assert (await apython.run_code("pwd", context=made)).stdout == "/tmp\n"
    assert {context.name: context.execution_count for context in await apython.contexts()}[unique] == 1
    assert (await apython.restart_context(unique)).pid not in (0, made.pid)
    await apython.delete_context(made)
    with pytest.raises(NotFoundError, match=unique):
        await apython.delete_context(unique)


def test_python_bash_and_sql_contexts_are_in_snapshots_and_forks(python, unique):
    def keep(number):
        python.run_code(f"import pandas as pd; {unique} = pd.DataFrame({{'n': [{number}]}})", check=True)
        python.run_code(f"{unique}={number}", "bash", check=True)
        python.run_code(f"drop table if exists {unique}; create table {unique} as select {number}", "sql", check=True)

    keep(5)
    snapshot = python.snapshot()
    keep(6)
    python.rollback(snapshot)
    with python.fork()[0] as fork:
        assert fork.run_code(f"int({unique}.n.sum())").text == "5"
        assert fork.run_code(f"echo ${unique}", "bash").stdout == "5\n"
        assert fork.run_code(f"select * from {unique}", "sql").result.table.rows == [[5]]


def test_what_a_sandbox_lacks_is_named(python, box):
    with pytest.raises(InvalidArgumentError, match="cobol"):
        python.run_code("1", "cobol")
    with pytest.raises(LanguageMissingError, match="template python"):
        box.run_code("1")
    with pytest.raises(NoDesktopError):
        box.desktop.screenshot()


def test_a_cell_streams_while_it_runs_and_can_be_interrupted(python):
    with python.stream_code(SLEEP, timeout=0) as cell:
        first = next(cell.events())
        assert isinstance(first, CodeOutput) and first.stream is OutputStream.STDOUT and first.text.startswith("asleep")
        cell.interrupt()
        done = cell.collect()
    assert (done.status, done.stdout, done.context_lost) == (CellStatus.INTERRUPTED, "asleep\n", False)
    assert done.command_id == cell.command_id


async def test_a_read_that_is_cancelled_loses_nothing(apython):
    async with apython.stream_code(SLEEP, timeout=0) as cell:
        await anext(cell.events())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(cell.collect(), 0.05)
        await cell.interrupt()
        done = await cell.collect()
    assert (done.status, done.stdout) == (CellStatus.INTERRUPTED, "asleep\n")


def test_leaving_the_block_interrupts_the_cell(python, unique):
    with python.stream_code(f"{unique} = 7; {SLEEP}", timeout=0) as cell:
        next(cell.events())
    assert_interrupted_with_its_state_kept(python, unique)


def test_ctrl_c_interrupts_the_cell(python, unique):
    script = f"""
import signal, sandtree
signal.signal(signal.SIGINT, signal.default_int_handler)
box = sandtree.Client().sandbox({python.id!r})
box.run_code({f"{unique} = 7; {SLEEP}"!r}, timeout=0, on_stdout=lambda _: print(flush=True))
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=120)[1]
    assert_interrupted_with_its_state_kept(python, unique)


async def test_cancelling_interrupts_the_cell_even_when_it_is_repeated_as_anyio_does(python, apython, unique):
    with anyio.CancelScope() as scope:
        await apython.run_code(f"{unique} = 7; {SLEEP}", timeout=0, on_stdout=lambda _: scope.cancel())
    assert scope.cancelled_caught
    assert_interrupted_with_its_state_kept(python, unique)


async def test_a_cell_that_is_cancelled_before_its_answer_is_found_and_interrupted(python, relay, unique):
    async with AsyncClient(relay.url, token()) as far:
        await far.daemon()
        relay.lose_answers()
        code = f"{unique} = 7; open('{unique}', 'w').close(); {SLEEP}"
        task = asyncio.create_task(far.sandbox(python.id).run_code(code, timeout=0))
        await asyncio.to_thread(eventually, lambda: python.files.exists(unique))
        task.cancel()
        relay.cut()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert_interrupted_with_its_state_kept(python, unique)


def test_a_cell_carries_on_across_a_cut_connection_and_runs_once(python, relay, unique):
    code = f"""{unique} = globals().get("{unique}", 0) + 1
import os, time
print("before", end="", flush=True)
while not os.path.exists("{unique}"):
    time.sleep(0.05)
print(" and after")
{unique}"""
    with Client(relay.url, token()) as far, far.sandbox(python.id).stream_code(code, timeout=0) as cell:
        assert next(cell.events()).text == "before"
        relay.cut()
        python.files.write(unique, "")
        done = cell.collect()
    assert (done.stdout, done.text) == ("before and after\n", "1")


def test_a_rollback_ends_a_cell_even_while_its_connection_is_lost(python, relay, unique):
    before = python.snapshot(temporary=True)
    with Client(relay.url, token()) as far, ThreadPoolExecutor() as pool:
        far.daemon()
        relay.lose_answers()
        running = pool.submit(far.sandbox(python.id).run_code, f"{unique} = 7; {SLEEP}", timeout=0)
        eventually(lambda: commands_with(python, unique))
        python.rollback(before)
        relay.cut()
        assert isinstance(running.exception(120), EpochEndedError)
    assert commands_with(python, unique) == []
