"""What a search finds."""

from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class SearchNode:
    """A state that a search reached. The first has no parent and no action."""

    parent: "SearchNode | None" = field(repr=False)
    action: object
    #: What the action returned: a command's RunResult, or the error if it brought the machine down.
    result: object = field(repr=False)
    score: float

    @property
    def path(self) -> list[object]:
        """The actions that lead here from the first state."""
        actions, node = [], self
        while node.parent:
            actions.append(node.action)
            node = node.parent
        return actions[::-1]

    @property
    def depth(self) -> int:
        return len(self.path)


@dataclass(frozen=True)
class SearchResult:
    best: SearchNode
    #: In the order in which they were reached.
    nodes: list[SearchNode] = field(repr=False)
