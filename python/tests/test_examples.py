import re
import subprocess
import sys

import pytest
from support import REPOSITORY, eventually

EXPECTED = {
    "best_of_n.py": ["Scores out of 3: [1, 2, 3]", "Kept: sort -n | tail -n 1"],
    "data_frame.py": ["Dropped: NameError", "Rolled back: [['Oslo', 3], ['Lima', 4]]", "The fork counts: 7"],
    "grpcurl.sh": ["Hello from a microVM"],
    "preview.py": ["For ten minutes, anybody can open http", "It says: Hello from a microVM"],
    "try_and_undo.py": ["Undone, because the command failed", "The file says: months of work", "Running: server"],
}


def output(*argv) -> str:
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_every_example_is_tested():
    assert {path.name for path in (REPOSITORY / "examples").iterdir() if path.is_file()} == {*EXPECTED, "rollouts.py"}


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.usefixtures("daemon")
def test_an_example_does_what_it_says(name):
    path = REPOSITORY / "examples" / name
    printed = output(sys.executable, "-W", "error", path) if name.endswith(".py") else output(path)
    for line, start in zip(printed.splitlines(), EXPECTED[name], strict=True):
        assert line.startswith(start)


@pytest.mark.full
def test_eight_rollouts_are_graded_on_their_files_alone_and_their_patches_apply(client, tmp_path):
    before = client.sandboxes()
    printed = output(sys.executable, "-W", "error", REPOSITORY / "examples/rollouts.py", tmp_path / "patches")
    grades = re.findall(r"^rollout-\d: claims (\w+), and (\w+)$", printed, re.M)
    assert [claim for claim, _ in grades] == ["failure"] + ["success"] * 7
    assert [number for number, (_, grade) in enumerate(grades) if grade == "passes"] == [3, 5]
    assert {box.id for box in client.sandboxes()} <= {box.id for box in before}
    # The daemon collects the snapshot that a cold boot made, which has its parent's labels, after its sandbox has gone.
    eventually(lambda: not client.snapshots(labels={"example": "rollouts"}))

    patches = sorted((tmp_path / "patches").iterdir())
    assert len({patch.read_bytes() for patch in patches}) == 8 and patches[0].read_bytes() == b""
    (tmp_path / "largest.sh").write_text("tail -n 1\n")
    subprocess.run(["git", "apply", patches[3]], cwd=tmp_path, check=True)
    assert (tmp_path / "largest.sh").read_text() == "sort -n | tail -n 1\n"


def test_the_manuals_first_sample_runs_as_written(client, capsys):
    sample = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/python.md").read_text(), re.S)[1]
    names = {}
    exec(sample, names)
    client.delete_snapshot(names["before"])
    assert capsys.readouterr().out == "changed  /home/user/app.py\n" + "42\n" * 2
