"""Times one scripted search with snapshots, and with each branch's commands replayed from the start."""

import sys
import time

from sandtree import Client, Sandbox, SearchNode, search

WIDTH, DEPTH = 2, 4
#: Each step appends its choice to a file, and then does this much work.
WORK = {
    "nothing more": "true",
    "a git commit": "git add --all && git -c user.name=a -c user.email=a@a.test commit --quiet --message step",
    "compiling a Python package": "python3 -m compileall -q -f json",
}
SET_UP = "git init --quiet . && cp -r /usr/lib/python3*/json . && touch choices"


def score(box: Sandbox) -> float:
    return box.files.read("choices").count(b"1") / DEPTH


def with_snapshots(box: Sandbox, work: str) -> list[SearchNode]:
    actions = [f"echo {choice} >>choices && {work}" for choice in range(WIDTH)]
    return search(box, lambda *_: actions, score, goal=None, max_depth=DEPTH).nodes


def by_replay(client: Client, start: str, nodes: list[SearchNode]) -> None:
    """It goes straight on where it can, and starts from a snapshot, which flatters a system that has none."""
    with client.create(snapshot=start) as box:
        at = nodes[0]
        for node in nodes[1:]:
            if node.parent is not at:
                box.rollback(start)
            for command in node.path[-1:] if node.parent is at else node.path:
                box.run(str(command)).check()
            if score(box) != node.score:
                sys.exit("the replay reached another state")
            at = node


def main() -> None:
    print("| each step | snapshots, s | replay, s | replay ÷ snapshots |\n|---|---|---|---|")
    with Client() as client, client.create() as origin:
        origin.run(SET_UP).check()
        start = origin.snapshot(temporary=True).id
        for name, work in WORK.items():
            began = time.monotonic()
            with client.create(snapshot=start) as box:
                nodes = with_snapshots(box, work)
            between = time.monotonic()
            by_replay(client, start, nodes)
            ours, theirs = between - began, time.monotonic() - between
            print(f"| {name} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
