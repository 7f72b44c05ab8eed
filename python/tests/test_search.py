import math

import pytest

from sandtree import InvalidArgumentError, async_search, search


@pytest.fixture
def word(box, client, unique):
    """A file that starts empty. The search leaves no snapshot."""
    path, before = f"/tmp/{unique}", client.snapshots(sandbox_id=box.id)
    box.files.write(path, "")
    yield path
    assert {each.id for each in client.snapshots(sandbox_id=box.id)} <= {each.id for each in before}


def spell(box, word, goal, **options):
    def expand(box, node):
        box.files.write(word, "spoiled by expand")
        return [f"printf {letter} >>{word}" for letter in "ab"]

    def score(box):
        text = box.files.read(word).decode()
        box.files.write(word, "spoiled by score")
        return len(text) / len(goal) if goal.startswith(text) else 0

    return search(box, expand, score, max_depth=len(goal), **options)


@pytest.mark.parametrize(
    "strategy", ["mcts", *(pytest.param(name, marks=pytest.mark.full) for name in ("best-first", "depth-first"))]
)
def test_a_search_leaves_the_sandbox_in_its_best_state(box, word, strategy):
    found = spell(box, word, "ba", strategy=strategy)
    assert (box.files.read(word), found.best.score, [action[7] for action in found.best.path]) == (b"ba", 1, ["b", "a"])
    assert (
        len(found.nodes) == {"mcts": 4, "best-first": 4, "depth-first": 6}[strategy]
        and found.best.result.exit_code == 0
    )


@pytest.mark.full
def test_a_search_ends_at_its_budget_or_when_nothing_is_left(box, word):
    assert len(spell(box, word, "c", max_nodes=1).nodes) == 2
    assert (len(spell(box, word, "c").nodes), box.files.read(word)) == (3, b"")
    with pytest.raises(InvalidArgumentError, match="900"):
        spell(box, word, "c", max_nodes=901)


@pytest.mark.full
@pytest.mark.vm
async def test_an_action_may_wreck_the_machine_and_an_exception_takes_it_back_to_the_start(abox, word):
    async def write(box):
        await box.files.write(word, "written")

    async def fail(box):
        await write(box)
        raise KeyError("mine")

    async def score(box):
        return len(await box.files.read(word))

    async def expand(box, node):
        return actions

    actions = [fail]
    with pytest.raises(KeyError, match="mine"):
        await async_search(abox, expand, score)
    actions = ["echo c | sudo tee /proc/sysrq-trigger", write]
    assert [node.score for node in (await async_search(abox, expand, score, goal=7)).nodes] == [0, -math.inf, 7]
