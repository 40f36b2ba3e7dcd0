import itertools
import math
import random

from tests.simulation.linearizability import Operation, unexplained


def write(began, ended, value, **more):
    return Operation("w", began, ended, writes={"x": value}, **more)


def read(began, ended, value):
    return Operation("r", began, ended, checks={"x": value})


def test_a_read_during_a_write_may_see_either_value():
    assert unexplained([write(0, 1, "a"), write(2, 9, "b"), read(3, 4, "a"), read(5, 6, "b")]) is None


def test_a_stale_read_is_named():
    stale = read(4, 5, "a")
    assert unexplained([write(0, 1, "a"), write(2, 3, "b"), stale]) is stale


def test_reads_may_not_go_back_during_a_write():
    assert unexplained([write(0, 1, "a"), write(2, 9, "b"), read(3, 4, "b"), read(5, 6, "a")])


def test_two_writes_on_one_version_cannot_both_commit():
    first = write(0, 5, "a", checks={"x": None})
    assert unexplained([first, write(0, 5, "b", checks={"x": None})])
    assert unexplained([first, write(0, 5, "b", checks={"x": None}, conflict=True)]) is None


def test_a_write_with_no_answer_takes_effect_late_or_never_but_not_twice():
    history = [write(0, math.inf, "a"), read(1, 2, None)]
    assert unexplained(history) is None
    assert unexplained([*history, read(3, 4, "a")]) is None
    assert unexplained([*history, read(3, 4, "a"), write(5, 6, "b"), read(7, 8, "a")])


def fits_in_some_order(history):
    def fits(order):
        state = {}
        for place, operation in enumerate(order):
            if any(later.ended < operation.began for later in order[place:]):
                return False
            if (state := operation.applied_to(state)) is None:
                return False
        return True

    answered = sum(operation.ended < math.inf for operation in history)
    orders = (order for size in range(answered, len(history) + 1) for order in itertools.permutations(history, size))
    return any(sum(operation.ended < math.inf for operation in order) == answered and fits(order) for order in orders)


def test_the_search_agrees_with_trying_every_order():
    rng, verdicts = random.Random(1), []
    for _ in range(400):
        history = []
        for value in range(5):
            began, seen = rng.uniform(0, 4), rng.choice([None, 0, 1])
            ended = began + rng.uniform(0, 3)
            if value > 2:
                history.append(read(began, ended, seen))
            elif rng.random() < 0.5:
                history.append(write(began, rng.choice([ended, math.inf]), value))
            else:
                history.append(write(began, ended, value, checks={"x": seen}, conflict=rng.random() < 0.5))
        verdicts.append(fits_in_some_order(history))
        assert (unexplained(history) is None) == verdicts[-1], "\n".join(map(str, history))
    assert min(verdicts.count(True), verdicts.count(False)) > 30
