"""Searches the states that a sandbox can reach, going back by rollback."""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Literal, TypeAlias

from sandtree.errors import CodeTimeoutError, CommandTimeoutError, InvalidArgumentError, SandtreeError
from sandtree.types import SearchNode, SearchResult

from . import runtime
from .sandbox import AsyncSandbox

#: A shell command, or a function that does something to the sandbox.
Action: TypeAlias = str | Callable[[AsyncSandbox], Awaitable[object]]
Actions: TypeAlias = Iterable[Action]
Strategy: TypeAlias = Literal["mcts", "best-first", "depth-first"]

_EXPLORATION = 1.0
_TIMED_OUT = (CommandTimeoutError, CodeTimeoutError)
_WRECKED = ("SANDBOX_FAILED", "GUEST_UNRESPONSIVE")


@dataclass(eq=False)
class _Branch:
    node: SearchNode
    parent: "_Branch | None"
    snapshot: str | None
    #: None until it has been expanded.
    untried: deque[Action] | None = None
    #: Those with something left to try.
    children: list["_Branch"] = field(default_factory=list)
    visits: int = 0
    total: float = 0

    @property
    def can_grow(self) -> bool:
        return self.untried is None or bool(self.untried)


def _choose(strategy: Strategy, branches: Sequence[_Branch]) -> _Branch | None:
    growing = [branch for branch in reversed(branches) if branch.can_grow]
    if not growing or strategy == "depth-first":
        return next(iter(growing), None)
    if strategy == "best-first":
        return max(reversed(growing), key=lambda branch: branch.node.score)
    # UCT. Scores may be on any scale, so the bonus is measured by their spread.
    scores = [branch.node.score for branch in branches if math.isfinite(branch.node.score)]
    weight = _EXPLORATION * (max(scores, default=0) - min(scores, default=0) or 1)

    def bound(parent: _Branch, child: _Branch) -> float:
        return child.total / child.visits + weight * math.sqrt(math.log(parent.visits) / child.visits)

    branch = branches[0]
    while not branch.can_grow:
        branch = max(branch.children, key=partial(bound, branch))
    return branch


class _Search:
    def __init__(self, box: AsyncSandbox, score: Callable[[AsyncSandbox], Awaitable[float]], max_depth: int) -> None:
        self.box, self.score, self.max_depth = box, score, max_depth
        self.branches: list[_Branch] = []
        #: The branch whose snapshot the sandbox still equals.
        self.at: _Branch | None = None
        self.snapshots: set[str] = set()

    def best(self) -> _Branch:
        return max(self.branches, key=lambda branch: branch.node.score)

    async def go_to(self, branch: _Branch) -> None:
        if self.at is not branch and branch.snapshot:
            await self.box.rollback(branch.snapshot)
        self.at = branch

    async def grow(self, parent: _Branch | None, action: Action | None) -> None:
        """Scores after the snapshot, so that nothing which scoring does is kept."""
        self.at, result, snapshot = None, None, None
        try:
            if action is not None:
                result = await (self.box.run(action) if isinstance(action, str) else action(self.box))
            snapshot = (await self.box.snapshot(temporary=True)).id
            self.snapshots.add(snapshot)
            score = float(await self.score(self.box))
        except SandtreeError as error:
            if parent is None or not (isinstance(error, _TIMED_OUT) or error.reason in _WRECKED):
                raise
            result, score = error, -math.inf
        if math.isnan(score):
            raise InvalidArgumentError("`score` returned NaN")

        branch = _Branch(SearchNode(parent.node if parent else None, action, result, score), parent, snapshot)
        if branch.node.depth >= self.max_depth or (parent and score == -math.inf):
            branch.untried = deque()
        self.branches.append(branch)
        if parent:
            parent.children.append(branch)
        above: _Branch | None = branch
        while above and math.isfinite(score):
            above.visits, above.total, above = above.visits + 1, above.total + score, above.parent
        branch.visits = max(branch.visits, 1)

    async def collect(self, keep: Iterable[_Branch]) -> None:
        for branch in reversed(self.branches):
            branch.children = [child for child in branch.children if child.can_grow or child.children]
        for snapshot in self.snapshots - {branch.snapshot for branch in keep}:
            await self.box._delete_snapshot(snapshot)
            self.snapshots.remove(snapshot)

    async def leave(self) -> None:
        await self.go_to(self.best())
        await self.collect([])

    async def give_up(self) -> None:
        # If the first score raised, there is a snapshot and no branch yet.
        if start := self.branches[0].snapshot if self.branches else next(iter(self.snapshots), None):
            await self.box.rollback(start)
        await self.collect([])


async def search(
    box: AsyncSandbox,
    expand: Callable[[AsyncSandbox, SearchNode], Awaitable[Actions]],
    score: Callable[[AsyncSandbox], Awaitable[float]],
    *,
    strategy: Strategy = "mcts",
    goal: float | None = 1.0,
    max_nodes: int = 100,
    max_depth: int = 10,
) -> SearchResult:
    """Tries sequences of actions, and leaves the sandbox in the state that scored best.

    `expand` gives the actions that are worth trying from a state, and `score` says how good a state is. Both get the
    sandbox in that state, and what they do to it is rolled back. A score of minus infinity ends a branch, as does an
    action that brings the machine down or reaches the sandbox's default time-out. The search ends at a score of `goal`,
    or after `max_nodes` actions. After an exception the sandbox is as it was at the start. No snapshot is left.
    """
    if strategy not in ("mcts", "best-first", "depth-first"):
        raise InvalidArgumentError(f"the strategy is mcts, best-first or depth-first, not {strategy!r}")
    if not 0 <= max_nodes <= 900 or max_depth < 0:
        raise InvalidArgumentError("`max_nodes` is from 0 to 900, and `max_depth` is not negative")
    state = _Search(box, score, max_depth)
    branches = state.branches
    try:
        await state.grow(None, None)
        while len(branches) <= max_nodes and (goal is None or state.best().node.score < goal):
            await state.collect([branches[0], state.best(), *(branch for branch in branches if branch.can_grow)])
            if not (branch := _choose(strategy, branches)):
                break
            await state.go_to(branch)
            if branch.untried is None:
                state.at = None
                actions = await expand(box, branch.node)
                branch.untried = deque([actions] if isinstance(actions, str) else islice(actions, max_nodes))
            else:
                await state.grow(branch, branch.untried.popleft())
    except BaseException as error:
        try:
            await runtime.finish(state.give_up)
        except SandtreeError as failure:
            error.add_note(f"the search was not rolled back: {failure}")
        raise
    await runtime.finish(state.leave)
    return SearchResult(state.best().node, [branch.node for branch in branches])
