"""The scripts of examples/redis-replicated, against real servers."""

import contextlib
import os
import signal

import pytest
import redis

from tests.support.recipes import Redis
from tests.support.waiting import wait_for


@pytest.fixture
def server():
    with contextlib.ExitStack() as stack:
        yield lambda settings="": stack.enter_context(contextlib.closing(Redis(settings))).start()


def write(primary, key, value="x"):
    with primary.connect() as client:
        client.set(key, value)
        assert client.wait(1, 20_000) >= 1


def on_disk(replica):
    def idle():
        info = replica.call("INFO")
        return (
            info["master_link_status"] == "up" and not info["aof_rewrite_in_progress"] + info["aof_rewrite_scheduled"]
        )

    wait_for(idle, "the replica to save its copy")


def pair(server):
    """A primary with the epoch 10 and the key "one", and its replica."""
    a, b = server(), server()
    assert (a.position(), b.position()) == ("empty", "empty")
    a.run("promote", token=10)
    b.follow(a, 10)
    write(a, "one")
    on_disk(b)
    return a, b


def test_a_handover_copies_nothing_and_reaches_a_replica_that_was_behind(server):
    a, b = pair(server)
    with pytest.raises(redis.AuthenticationError):
        a.connect("wrong").ping()
    assert (a.attempt("ready")[0], b.attempt("ready")[0]) == (0, 0)

    os.kill(b.process("redis-server"), signal.SIGSTOP)
    a.call("SET", "large", "x" * 12_000_000)
    a.run("demote")
    final = a.position()
    with pytest.raises(redis.ReadOnlyError):
        a.call("SET", "late", "x")
    os.kill(b.process("redis-server"), signal.SIGCONT)
    wait_for(lambda: b.position() == final, "the replica to catch up")
    assert (a.position(), a.attempt("ready")[0]) == (final, 0)

    assert "the token 10 is not above the epoch 10" in b.attempt("promote", token=10)[2]
    b.run("promote", token=11)
    a.follow(b, 11)
    write(b, "two")
    assert (b.call("INFO")["sync_full"], sorted(a.call("KEYS", "*"))) == (0, ["large", "one", "two"])


def test_a_primary_that_restarts_empty_wipes_no_replica(server):
    a, b = pair(server)
    assert a.crash().wipe().start().position() == "empty"
    # Not even if it is a primary, as a stranger at the same address would be.
    a.call("REPLICAOF", "NO", "ONE")
    refusals = b.log.count("WRONGPASS")
    wait_for(lambda: b.log.count("WRONGPASS") > refusals, "the replica to be refused")
    assert (b.numbers()[0], b.call("KEYS", "*"), b.attempt("ready")[0]) == (10, ["one"], 1)
    b.run("promote", token=11)
    a.follow(b, 11)
    assert a.call("KEYS", "*") == ["one"]


def test_a_position_after_a_restart_claims_no_more_than_is_known(server):
    a, b = pair(server)
    a.run("demote")
    final = a.position()
    wait_for(lambda: b.position() == final, "the replica to catch up")
    assert b.stop().start().position() == b.crash().start().position() == final
    assert a.crash().start().numbers() > b.numbers()

    a.run("promote", token=11)
    b.follow(a, 11)
    on_disk(b)
    seen = b.position()
    write(a, "two")
    assert b.crash().start().position() == b.stop().start().position() == seen + "+"
    assert sorted(b.call("KEYS", "*")) == ["one", "two"]


def test_a_replica_that_crashes_before_its_copy_is_on_disk_is_empty(server):
    a, b = pair(server)
    b.stop().start().position()
    b.call("CONFIG", "SET", "rdb-key-save-delay", 30_000_000)
    b.run("follow", leader=a, token=10)
    write(a, "two")
    assert b.crash().start().position() == "empty"
    assert b.call("GET", "two") is None
    b.follow(a, 10)
    on_disk(b)
    assert b.crash().start().position().startswith("10 ")


def test_the_epoch_outlasts_flushall_and_a_full_server_is_promoted(server):
    a, b = pair(server)
    a.call("FLUSHALL")
    with pytest.raises(redis.exceptions.NoPermissionError):
        a.call("FUNCTION", "FLUSH")
    assert a.numbers()[0] == 10
    b.call("CONFIG", "SET", "maxmemory", 1)
    b.run("promote", token=11)
    assert (b.numbers()[0], b.call("INFO")["maxmemory"]) == (11, 1)

    # Data from before the hooks has the epoch 0.
    a.call("SET", "old", "x")
    a.call("FUNCTION", "DELETE", "tenure")
    assert a.numbers()[0] == 0
