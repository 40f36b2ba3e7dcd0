"""Whether what clients saw could have come from one copy of the data, changed one request at a time.

The search is Wing and Gong's, with Lowe's memory of dead ends: take any request that began before
every remaining one ended, try it on the model, and go back if its answer does not fit.

Every value is written once, so a value stands for its version. None is a missing key.
"""

import math
from dataclasses import dataclass, field


@dataclass(slots=True)
class Operation:
    """A read is a transaction that checks for the values it returned."""

    client: str
    began: float
    ended: float = math.inf  # never, if no answer came: it may take effect at any later time, or not at all
    checks: dict = field(default_factory=dict)
    writes: dict = field(default_factory=dict)
    conflict: bool = False

    def __str__(self):
        answer = "no answer" if self.ended == math.inf else "conflict" if self.conflict else "ok"
        what = f"if {self.checks} write {self.writes}: {answer}" if self.writes else f"read {self.checks}"
        return f"{self.client} {self.began:.4f}..{self.ended:.4f} {what}"

    def applied_to(self, state):
        """The state after it, or None if its answer rules this state out."""
        passes = all(state.get(key) == value for key, value in self.checks.items())
        if passes == self.conflict:
            return None
        return state | self.writes if passes and self.writes else state


def unexplained(history):
    """None if the history is linearizable. Otherwise the answer that the best order could not explain."""
    operations = sorted(history, key=lambda operation: operation.began)
    # A node of the search: the operations before `frontier` are placed, except those in `skipped`.
    stack = [(0, (), {})]
    visited = set()
    furthest, culprit = -1.0, None
    while stack:
        frontier, skipped, state = stack.pop()
        candidates = list(skipped)
        first_end = min((operations[index].ended for index in skipped), default=math.inf)
        while frontier < len(operations) and operations[frontier].began <= first_end:
            first_end = min(first_end, operations[frontier].ended)
            candidates.append(frontier)
            frontier += 1
        if first_end == math.inf:
            return None
        if first_end > furthest:
            furthest, culprit = first_end, next(operations[i] for i in candidates if operations[i].ended == first_end)
        moves = [(index, after) for index in candidates if (after := operations[index].applied_to(state)) is not None]
        # What changes nothing and fits now can go now, so reads add no branches.
        moves = next(([move] for move in moves if move[1] is state), moves)
        for index, after in sorted(moves, key=lambda move: -operations[move[0]].ended):
            rest = tuple(other for other in candidates if other != index)
            if (memo := (frontier, rest, frozenset(after.items()))) not in visited:
                visited.add(memo)
                stack.append((frontier, rest, after))
    return culprit
