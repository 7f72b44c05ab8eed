"""Which of a Python context's generators a fork reseeds. `os.fork` and a new host name stand in for a VM's fork."""

import subprocess
import sys

from support import REPOSITORY

CONTEXT = """
import copy, os, pickle, random, sqlite3, sys
from types import SimpleNamespace
import numpy as np
from sandtree_code.drivers.python import seeds

seeds.watch()
rng, seeded_rng = np.random.default_rng(), np.random.default_rng(1)
own, seeded_own, seeded_later, restored = random.Random(), random.Random(1), random.Random(), random.Random()
seeded_later.seed(1)
restored.setstate(seeded_own.getstate())
database = sqlite3.connect(":memory:")
database.execute("select random()")
assert pickle.loads(pickle.dumps(np.random.default_rng)) is np.random.default_rng
draws = {
    "numpy's global": np.random.rand,
    "default_rng()": rng.random,
    "spawned": lambda: rng.spawn(1)[0].random(),
    "Random()": own.random,
    "SQLite": lambda: database.execute("select hex(randomblob(8))").fetchone(),
    "default_rng(1)": seeded_rng.random,
    "a copy of that": copy.deepcopy(seeded_rng).random,
    "Random(1)": seeded_own.random,
    "seeded later": seeded_later.random,
    "restored": restored.random,
}
for _ in range(1000):
    np.random.default_rng()
assert len(seeds._bits) < 100


def drawn_on(host):
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.uname = lambda: SimpleNamespace(nodename=host)
        seeds.check()
        os.write(writing, pickle.dumps({name: draw() for name, draw in draws.items()}))
        os._exit(0)
    os.close(writing)
    return pickle.loads(os.read(reading, 4096))


one, other = map(drawn_on, sys.argv[1:] or [os.uname().nodename] * 2)
print(*(name for name in draws if one[name] != other[name]), sep="\\n", end="")
"""


def differing(*hosts):
    library = REPOSITORY / "rootfs/interpreter/usr/local/lib/sandtree"
    argv = [sys.executable, "-B", "-c", CONTEXT, *hosts]
    return subprocess.run(argv, cwd=library, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


def test_a_fork_reseeds_the_generators_that_the_code_did_not_seed_and_a_rollback_none():
    assert differing("sb-a", "sb-b") == ["numpy's global", "default_rng()", "spawned", "Random()", "SQLite"]
    assert differing() == []
