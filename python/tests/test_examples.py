import re
import subprocess
import sys

import pytest
from support import REPOSITORY

EXPECTED = {
    "best_of_n.py": ["Scores out of 3: [1, 2, 3]", "Kept: sort -n | tail -n 1"],
    "grpcurl.sh": ["Hello from a microVM"],
    "preview.py": ["For ten minutes, anybody can open http", "It says: Hello from a microVM"],
    "try_and_undo.py": ["Undone, because the command failed", "The file says: months of work", "Running: server"],
}


def output(*argv) -> str:
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("name", sorted(path.name for path in (REPOSITORY / "examples").iterdir() if path.is_file()))
def test_an_example_does_what_it_says(name):
    path = REPOSITORY / "examples" / name
    printed = output(sys.executable, "-W", "error", path) if name.endswith(".py") else output(path)
    for line, start in zip(printed.splitlines(), EXPECTED[name], strict=True):
        assert line.startswith(start)


def test_the_manuals_first_sample_runs_as_written(client, capsys):
    sample = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/python.md").read_text(), re.S)[1]
    names = {}
    exec(sample, names)
    client.delete_snapshot(names["before"])
    assert capsys.readouterr().out == "changed  /home/user/app.py\n" + "42\n" * 2
