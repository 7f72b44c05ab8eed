import asyncio
import hashlib
import io
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from support import commands_with, eventually

import sandtree
from sandtree import AsyncClient, EndReason, OutputStream, TerminalSize


def test_a_result_has_both_streams_as_text_and_bytes_and_its_costs(box):
    result = box.run(r"printf 'caf\303\251\377'; echo warning >&2; exit 3")
    assert (result.stdout, result.stdout_bytes) == ("café\ufffd", b"caf\xc3\xa9\xff")
    assert (result.stderr, result.stderr_bytes, result.exit_code) == ("warning\n", b"warning\n", 3)
    assert not (result.ok or result.timed_out or result.out_of_memory or result.stdout_dropped)
    assert result.duration > 0 and result.cpu_time > 0 and result.peak_memory_bytes > 0
    with pytest.raises(sandtree.CommandFailedError, match=r"exit code 3.*warning") as caught:
        result.check()
    assert caught.value.result is result


def test_a_string_runs_under_bash_and_a_list_directly(box):
    assert box.run("echo {a,b}").stdout == "a b\n"
    assert box.run(["echo", "$HOME", "{a,b}"]).stdout == "$HOME {a,b}\n"


def test_a_string_runs_under_sh_where_there_is_no_bash(client, unique):
    with client.create() as box:
        box.files.as_user("root").remove("/bin/bash")
        for _ in range(2):
            assert box.run("echo $0 >> log; cat log", request_id=unique).stdout == "/bin/sh\n"
        assert box.start("echo $0").collect().stdout == "/bin/sh\n"


def test_user_folder_and_environment_can_be_chosen(box):
    script = 'echo "$(whoami) $PWD $A"'
    assert box.run(script).stdout == "user /home/user \n"
    assert box.run(script, user="root", cwd="/tmp", env={"A": "$b"}).stdout == "root /tmp $b\n"


def test_a_failure_to_start_keeps_its_kind(box):
    for argv, options, kind in [
        (["no-such-program"], {}, FileNotFoundError),
        (["/etc/passwd"], {}, PermissionError),
        (["true"], {"user": "nobody-at-all"}, sandtree.UserNotFoundError),
        (["true"], {"cwd": "/nowhere"}, sandtree.BadWorkingFolderError),
    ]:
        with pytest.raises(kind) as caught:
            box.run(argv, **options)
        assert isinstance(caught.value, sandtree.WorkloadError)
    with pytest.raises(sandtree.InvalidArgumentError, match="no program"):
        box.run([])


def test_a_time_out_is_the_sandboxs_unless_told_and_ends_in_a_result(box, unique):
    result = box.run(["sleep", "600"], timeout=0.2)
    assert result.timed_out and not result.ok
    box.run(["true", unique])
    box.run(["true", unique], timeout=0)
    assert [command.spec.timeout for command in box.commands() if unique in command.spec.argv] == [30, 0]


@pytest.mark.full
def test_an_attempt_that_reaches_the_default_time_out_is_rolled_back(client):
    with client.create() as box:
        with pytest.raises(sandtree.CommandTimeoutError) as caught, box.attempt():
            box.run("echo half | tee done; sleep 600")
        assert caught.value.result.stdout == "half\n" and not box.files.exists("done")


@pytest.mark.parametrize("size", [0, 1 << 20, (1 << 20) + 1, pytest.param(50 << 20, marks=pytest.mark.full)])
def test_input_of_any_size_arrives_whole(box, size):
    data = os.urandom(size)
    assert box.run(["md5sum"], stdin=data, timeout=0).stdout.split()[0] == hashlib.md5(data).hexdigest()


async def test_input_can_be_text_a_file_or_pieces(box, abox):
    async def pieces():
        yield b"a"
        yield b""
        yield b"b"

    for make in (lambda: "ab", lambda: io.BytesIO(b"ab"), lambda: [b"a", b"", b"b"]):
        assert box.run(["cat"], stdin=make()).stdout == (await abox.run(["cat"], stdin=make())).stdout == "ab"
    assert (await abox.run(["cat"], stdin=pieces())).stdout == "ab"


def test_input_that_is_not_read_is_no_error(box):
    assert box.run(["head", "-c3"], stdin=iter(lambda: b"y" * 100_000, None)).stdout == "yyy"


async def test_input_that_fails_ends_the_command_and_is_not_passed_off_as_whole(box, abox, unique):
    def broken():
        yield b"half"
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        box.run(f"cat; touch {unique}", stdin=broken())
    with pytest.raises(ZeroDivisionError):
        await abox.run(f"cat; touch {unique}", stdin=broken())
    assert commands_with(box, unique) == ["killed", "killed"] and not box.files.exists(unique)


@pytest.mark.full
def test_long_output_keeps_its_start_and_end_and_counts_the_rest(box):
    result = box.run("echo start; head -c 20M /dev/zero; echo end", timeout=0)
    assert result.stdout_kept.startswith(b"start\n") and result.stdout_kept.endswith(b"end\n")
    assert len(result.stdout_kept) + result.stdout_dropped == (20 << 20) + 10
    assert (result.stdout_dropped_at, result.stderr_dropped) == (8 << 20, 0)


@pytest.mark.full
@pytest.mark.vm
def test_running_out_of_memory_is_reported(client):
    # An emulated host fills only a few MiB a second.
    with client.create(memory_mib=128) as box:
        assert box.run(["tail", "/dev/zero"], timeout=0).out_of_memory
        assert box.run(["true"]).ok


def test_a_background_command_takes_input_and_can_be_read_on_from_an_offset(box):
    command = box.start(["cat"], open_stdin=True)
    command.write("one ")
    assert next(command.output()).data == b"one "
    assert [output.data for output in command.output(follow=False)] == [b"one "]
    with pytest.raises(TimeoutError):
        command.wait(timeout=0.2)
    again = box.command(command.id)
    again.write(b"two")
    again.close_input()
    assert [(o.stream, o.offset, o.data) for o in again.output(stdout_offset=4)] == [(OutputStream.STDOUT, 4, b"two")]
    assert command.wait().ok and command.collect().stdout == "one two"
    with pytest.raises(BrokenPipeError):
        again.write("late")


def test_a_signal_reaches_the_command(box):
    command = box.start(["sleep", "600"])
    command.signal(signal.SIGTERM)
    assert (command.wait().exit_code, command.wait().signal) == (143, 15)


def test_a_terminal_has_the_size_that_it_was_last_given(box):
    command = box.start("stty size; read; stty size", terminal=TerminalSize(10, 20))
    next(command.output())
    command.resize(30, 40)
    command.write("\n")
    assert command.collect().stdout.split() == ["10", "20", "30", "40"]


def test_a_service_restarts_until_it_is_killed(box, unique):
    box.start(["sleep", "600"], service=unique).signal(signal.SIGKILL)
    service = box.command(unique)
    eventually(lambda: service.info().restarts)
    assert unique in [command.spec.service for command in box.commands(running_only=True)]
    assert service.kill().reason is EndReason.KILLED


async def test_the_blocking_client_works_inside_an_event_loop_and_from_threads(box):
    assert box.run(["echo", "loop"]).stdout == "loop\n"
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: int(box.run(["echo", str(n)]).stdout), range(8))) == list(range(8))


@pytest.mark.parametrize("count", [10, pytest.param(150, marks=pytest.mark.full)])
async def test_many_commands_share_one_connection(abox, count):
    results = await asyncio.gather(*(abox.run(["echo", str(n)], timeout=0) for n in range(count)))
    assert [int(result.stdout) for result in results] == list(range(count))


def test_one_async_client_serves_one_event_loop_after_another(box):
    abox = AsyncClient().sandbox(box.id)
    assert [asyncio.run(abox.run(["echo", word])).stdout for word in "ab"] == ["a\n", "b\n"]


def test_ctrl_c_ends_the_command(box, unique):
    script = f"""
import signal, sandtree
signal.signal(signal.SIGINT, signal.default_int_handler)
sandtree.Client().sandbox({box.id!r}).run("sleep 600 # {unique}", timeout=0)
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: commands_with(box, unique))
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=120)[1]
    assert commands_with(box, unique) == ["killed"]


async def test_cancelling_ends_the_command_even_when_it_is_repeated_as_anyio_does(box, abox, unique):
    with anyio.CancelScope() as scope:
        await abox.run(f"echo; sleep 600 # {unique}", timeout=0, on_output=lambda _: scope.cancel())
    assert scope.cancelled_caught and commands_with(box, unique) == ["killed"]


def test_a_callback_that_raises_ends_a_command_that_is_still_printing(box, unique):
    with pytest.raises(ZeroDivisionError):
        box.run(["yes", unique], timeout=0, on_output=lambda _: 1 / 0)
    assert commands_with(box, unique) == ["killed"]
