"""Output that was cut, and work that a default time-out stopped, never pass for whole. No daemon is needed."""

import math

import pytest

from sandtree import Client, CodeTimeoutError, CommandFailedError, CommandTimeoutError, OutputCutError, search
from sandtree import _proto as pb
from sandtree._proto import rpc

REF = {"sandbox_id": "box", "epoch": 1, "command_id": "one"}


@pytest.fixture
def far(stand_in):
    with Client(stand_in.url, "t") as client:
        yield client.sandbox("box")


def serve_command(stand_in, *outputs, **result):
    responses = [{"started": {"ref": REF}}, *({"output": one} for one in outputs), {"ended": {"result": result}}]
    stand_in.serve(rpc.RUN_COMMAND, lambda *_: (pb.RunCommandResponse(**one) for one in responses), "unary_stream")


def serve_cell(stand_in, **end):
    responses = [{"started": REF}, {"stdout": "start"}, {"result": {"main": True, "text": "42"}}, {"ended": end}]
    stand_in.serve(rpc.RUN_CODE, lambda *_: (pb.RunCodeResponse(**one) for one in responses), "unary_stream")


def test_a_commands_cut_output_can_be_shown_but_not_taken_for_whole(stand_in, far):
    pieces = [{"data": b"a,1\n"}, {"data": b"z,9\n", "offset": 104, "dropped_bytes": 100}]
    outputs = [{"stream": f"OUTPUT_STREAM_{name}", **piece} for name in ("STDOUT", "STDERR") for piece in pieces]
    serve_command(stand_in, *outputs, reason="END_REASON_EXITED", exit_code=1)
    result = far.run(["print"])
    for name in ("stdout", "stdout_bytes", "stderr_bytes"):
        with pytest.raises(OutputCutError, match="100 bytes"):
            getattr(result, name)
    assert result.stdout_excerpt == result.stderr == "a,1\n\n[100 bytes are missing here]\nz,9\n"
    assert (result.stdout_kept, result.stdout_dropped_at) == (b"a,1\nz,9\n", 4)
    with pytest.raises(CommandFailedError, match="exit code 1"):
        result.check()


def test_a_cells_cut_output_can_be_shown_but_not_taken_for_whole(stand_in, far):
    serve_cell(stand_in, status="CELL_STATUS_OK", truncated=True, stdout_truncated=True)
    execution = far.run_code("flood()", check=True)
    assert (execution.text, execution.stdout_excerpt) == ("42", "start")
    with pytest.raises(OutputCutError):
        _ = execution.stdout


def test_a_commands_time_out_raises_unless_the_caller_chose_it(stand_in, far):
    serve_command(stand_in, reason="END_REASON_TIMED_OUT", duration={"seconds": 30})
    with pytest.raises(CommandTimeoutError, match="after 30 s") as caught:
        far.run(["slow"])
    assert caught.value.result.timed_out and far.run(["slow"], timeout=30).timed_out


def test_a_cells_time_out_raises_unless_the_caller_chose_it(stand_in, far):
    serve_cell(stand_in, status="CELL_STATUS_TIMED_OUT")
    with pytest.raises(CodeTimeoutError) as caught:
        far.run_code("slow()")
    assert caught.value.execution.stdout == "start"
    for read in (lambda cell: list(cell.events()), lambda cell: cell.collect()):
        with pytest.raises(CodeTimeoutError), far.stream_code("slow()") as cell:
            read(cell)
    assert far.run_code("slow()", timeout=30).status == "timed_out"


def test_a_search_keeps_nothing_of_an_action_that_reached_the_default_time_out(stand_in, far):
    serve_command(stand_in, reason="END_REASON_TIMED_OUT")
    stand_in.serve(rpc.CREATE_SNAPSHOT, lambda *_: pb.CreateSnapshotResponse(snapshot={"id": "start"}))
    stand_in.serve(rpc.ROLLBACK_SANDBOX, lambda *_: pb.RollbackSandboxResponse())
    stand_in.serve(rpc.DELETE_SNAPSHOT, lambda *_: pb.DeleteSnapshotResponse())
    found = search(far, lambda *_: ["slow"], lambda _: 0)
    assert [node.score for node in found.nodes] == [0, -math.inf]
