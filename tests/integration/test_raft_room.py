"""Each group has a quota of room, and none can take what another needs to elect a leader."""

import asyncio

import pytest

from tenure.election.keys import Keys
from tenure.raft.core import room
from tenure.raft.core.machine import Machine, Purge, SetLimit, Txn, encode
from tenure.raft.server.serving import single_node
from tenure.store.base import Committed, QuotaExceeded
from tenure.store.connect import connect

FIRST, SECOND, THIRD, NEW = (Keys.of("ns", name, "uid") for name in ("first", "second", "third", "new"))
VALUE = bytes(64 * 1024)


async def put(store, key, value):
    outcome = await store.txn({}, {key: value}, timeout=30)
    assert isinstance(outcome, Committed), outcome


def test_only_a_groups_values_count_as_application_data():
    data = Keys.of("data", "data", "data")
    assert all(map(room.is_application_data, [data.data("a"), data.data("a/b"), data.data_count]))
    others = [data.roster, data.member("data"), data.record("data/data"), data.job("data"), "data", "a/b/c/data"]
    assert not any(map(room.is_application_data, others))


def test_a_raised_limit_survives_a_snapshot_and_a_recovery():
    state = Machine("one")
    state.apply(2, encode(SetLimit(room.RAISED_LIMIT)))
    assert Machine.load(state.dump()).limit == state.reborn("two", ()).limit == room.RAISED_LIMIT


def test_a_groups_usage_follows_every_kind_of_change_and_is_the_same_after_a_snapshot():
    state, key = Machine("one"), FIRST.data("a")
    commands = [
        Txn({}, dict.fromkeys([key, FIRST.data("b"), FIRST.roster, SECOND.record("x"), SECOND.job("j")], b"123"), []),
        Txn({}, {key: b"12345"}, [FIRST.data("b"), FIRST.data("missing")]),
        Txn({key: None}, {FIRST.data("conflict"): b""}, []),
        Purge(SECOND.prefix),
    ]
    for index, command in enumerate(commands):
        state.apply(index, encode(command))
        loaded = Machine.load(state.dump())
        assert (loaded.usage, loaded.size) == (state.usage, state.size)
    assert state.usage == {room.Account(FIRST.prefix, True): room.Usage(len(key) + 5 + room.KEY_OVERHEAD, 1)}


@pytest.fixture
async def store(tmp_path):
    async with single_node(tmp_path) as address:
        store = connect(address)
        yield store
        await store.close()


async def fill(store, key_of, value, refusal):
    """Writes that race each other, until one is refused. Returns how many were made."""
    made = 0
    for first in range(0, 10_000, 32):
        racing = (put(store, key_of(str(n)), value) for n in range(first, first + 32))
        errors = [error for error in await asyncio.gather(*racing, return_exceptions=True) if error]
        made += 32 - len(errors)
        if errors:
            assert all(isinstance(error, QuotaExceeded) and refusal in str(error) for error in errors), errors
            return made
    pytest.fail("nothing was refused")


async def test_groups_that_fill_their_quotas_and_then_the_store_stop_no_election(store):
    for keys in (FIRST, SECOND, THIRD):
        await put(store, keys.record("main"), b"a lease")
    await put(store, SECOND.data("cursor"), b"9")
    assert await fill(store, FIRST.data, VALUE, "quota of 17 MiB for application data") == 270
    assert await fill(store, SECOND.data, VALUE, "limit of 24 MiB for application data") == 112
    await fill(store, THIRD.record, bytes(16_000), "quota of 4 MiB for elections")
    await fill(store, FIRST.record, bytes(2000), "limit of 28 MiB")

    for keys in (FIRST, SECOND, THIRD):  # each goes on with what it has
        await put(store, keys.record("main"), b"a lease of a member with a longer name")
        for key in (keys.tenure("main"), keys.member("new-pod"), keys.job("report"), keys.roster):
            await put(store, key, bytes(3000))
    await fill(store, THIRD.member, bytes(16_000), "quota of 4 MiB for elections")  # its allowance ends too
    await put(store, FIRST.data("0"), VALUE)

    for number in range(300):
        keys = Keys.of("ns", "new", str(number))
        own = [keys.roster, keys.record("main"), keys.tenure("main"), *map(keys.member, "abc")]
        assert isinstance(await store.txn({}, dict.fromkeys(own, bytes(500)), timeout=30), Committed)

    assert await store.txn({}, {}, [FIRST.data(str(n)) for n in range(64)], timeout=30) == Committed({})
    await store.purge(THIRD.prefix, timeout=30)
    await put(store, SECOND.data("fits-again"), VALUE)


async def test_groups_that_fill_the_room_for_values_leave_others_their_first_values_and_cursors(store, monkeypatch):
    monkeypatch.setattr(room, "data_limit", lambda limit, modest=False: (2 if modest else 1) * room.MIB)
    await put(store, FIRST.data("cursor"), b"9")
    await fill(store, FIRST.data, VALUE, "for application data, which all groups")
    assert await fill(store, NEW.data, bytes(32_000), "for application data, which all groups") == 4
    await put(store, FIRST.data("cursor"), b"10")


async def test_small_keys_are_limited_in_number_and_a_delete_cannot_pay_for_several_writes(store):
    assert await fill(store, FIRST.data, b"", "quota of 1024 keys") == 1024
    swaps = (store.txn({}, {FIRST.data(f"new-{n}"): b""}, [FIRST.data("0")], timeout=30) for n in range(8))
    await asyncio.gather(*swaps, return_exceptions=True)
    assert len(await store.list(FIRST.prefix, timeout=30)) <= 1024


async def test_all_that_one_group_may_have_fits_beside_500_others(store):
    async def write(keys, size):
        for first in range(0, len(keys), 6):
            puts = dict.fromkeys(keys[first : first + 6], bytes(size))
            assert isinstance(await store.txn({}, puts, timeout=30), Committed)

    def own_keys(keys, elections, members):
        records = [key(f"election-{n}") for n in range(elections) for key in (keys.record, keys.tenure)]
        return [keys.roster, *records, *(keys.member(f"pod-{n}") for n in range(members))]

    groups = [Keys.of("a-namespace", f"group-{n}", "u" * 36) for n in range(501)]
    await asyncio.gather(*(write(own_keys(keys, 1, 3), 500) for keys in groups[1:]))
    await write(own_keys(groups[0], 500, 500), 500)
    await write([groups[0].data(f"{n:0200}") for n in range(256)], len(VALUE))
