"""The scripts of examples/postgresql, against real servers."""

import contextlib
import os
import signal
import subprocess

import psycopg
import pytest

from tests.support.recipes import Postgres, scripts
from tests.support.waiting import wait_for

ROWS = "SELECT n FROM numbers ORDER BY n"
STANDBYS = "SELECT sync_state FROM pg_stat_replication WHERE state = 'streaming'"
ALONE = "SET synchronous_commit = local"


@pytest.fixture
def server():
    with contextlib.ExitStack() as stack:
        yield lambda settings="": stack.enter_context(contextlib.closing(Postgres(settings))).start()


def pair(server, settings=""):
    """A primary with the epoch 10 and the row 1, and its standby."""
    a, b = server(settings), server(settings)
    assert (a.position(), a.run("demote")) == ("empty", "")
    a.run("promote", token=10)
    assert b.follow(a, 10).endswith("clone")
    a.sql("CREATE TABLE numbers (n int)", "INSERT INTO numbers VALUES (1)")
    return a, b


def holds(standby, *rows):
    wait_for(lambda: standby.sql(ROWS) == list(rows), f"the rows {rows}")


def test_the_scripts_are_posix_shell(tmp_path):
    for example in ("postgresql", "redis-replicated"):
        files = scripts(example)
        for name, text in files.items():
            if text.startswith("#!"):
                (tmp_path / name).write_text(text.replace('. "$(dirname "$0")/common"', files["common"]))
                # A script does not use all of "common".
                subprocess.run(["shellcheck", "--exclude", "SC2034,SC2317,SC2329", tmp_path / name], check=True)


def test_a_handover_copies_nothing_and_a_crashed_primary_is_rewound(server):
    a, b = pair(server)
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        a.connect("wrong")
    assert b.sql("SHOW default_text_search_config") == ["pg_catalog.english"]
    assert (a.attempt("probe", "ready")[0], b.attempt("probe", "ready")[0]) == (0, 0)

    a.run("demote")
    assert a.sql("SELECT pg_is_in_recovery()") == [True]
    assert b.position() == a.position()
    assert "the token 10 is not above the epoch 10" in b.attempt("promote", token=10)[2]
    b.run("promote", token=11)
    assert a.follow(b, 11).endswith("stream")
    # Before version 16, pg_rewind misreads a timeline that has had no checkpoint. The hook then clones.
    b.sql("INSERT INTO numbers VALUES (2)", "CHECKPOINT")

    a.run("demote")
    b.sql(ALONE, "INSERT INTO numbers VALUES (-1)")
    os.kill(b.process("config_file="), signal.SIGKILL)
    assert b.exit_status() == 128 + signal.SIGKILL
    assert b.start().numbers() > a.numbers()
    assert b.sql("SELECT pg_is_in_recovery()") == [True]
    a.run("promote", token=12)
    assert b.follow(a, 12).endswith("rewind")
    a.sql("INSERT INTO numbers VALUES (3)")
    holds(b, 1, 2, 3)

    # Only a standby that followed in this tenure confirms a commit.
    a.run("promote", token=13)
    wait_for(lambda: a.sql(STANDBYS) == ["async"], "the standby to reconnect")
    b.follow(a, 13)
    wait_for(lambda: a.sql(STANDBYS) == ["quorum"], "the standby to count")

    a.stop()
    wait_for(lambda: b.attempt("probe", "live")[0] == 1, "a standby with no WAL to notice")
    assert b.attempt("follow", leader=a, token=14)[0] != 0
    holds(b, 1, 2, 3)


def test_a_position_covers_wal_that_was_acknowledged_and_not_replayed(server):
    a, b = pair(server)
    with contextlib.closing(b.connect()) as reader:
        reader.execute("BEGIN; SELECT FROM numbers")
        a.sql("BEGIN; LOCK numbers; INSERT INTO numbers VALUES (2); COMMIT")
        # The reader holds up the replay. By default it could for 30 s, far beyond the hook's timeout.
        assert b.sql("SHOW max_standby_streaming_delay") == b.sql("SHOW max_standby_archive_delay") == ["1s"]
        assert b.numbers()[0] == 10
        with pytest.raises(psycopg.Error, match="conflict with recovery"):
            reader.execute("SELECT FROM numbers")

    a.run("promote", token=11)
    b.follow(a, 11)
    replay = b.process("startup")
    os.kill(replay, signal.SIGSTOP)
    a.sql("INSERT INTO tenure.epochs VALUES (12, 3)", "INSERT INTO numbers SELECT generate_series(2, 100000)")
    acknowledged = a.numbers()
    with b.spawn("position", stdout=subprocess.PIPE) as hook:
        waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        wait_for(lambda: b.sql(waiting), "the hook to wait for the replay")
        os.kill(replay, signal.SIGCONT)
        assert tuple(map(int, hook.stdout.read().split())) >= acknowledged

    # After a crash, the standby accepts connections before it has replayed all that it has.
    os.kill(replay, signal.SIGSTOP)
    a.sql("INSERT INTO numbers SELECT generate_series(1, 300000)")
    acknowledged = a.numbers()
    assert b.crash().start().numbers() >= acknowledged


def test_a_half_made_copy_is_empty_and_another_database_is_never_overwritten(server):
    a, b = pair(server)
    b.stop().wipe().start()
    with b.spawn("follow", leader=a, token=10) as hook:
        wait_for((b.data / "pgdata.new/base").exists, "the copy to begin", interval=0.001)
        os.killpg(hook.pid, signal.SIGKILL)
    assert b.position() == b.crash().start().position() == "empty"

    b.run("promote", token=11)
    status, _, errors = a.attempt("follow", leader=b, token=11)
    assert (status, "holds another database than that of the-leader" in errors) == (1, True)
    holds(a, 1)


def test_a_standby_is_cloned_if_its_timeline_only_shares_a_number_or_its_wal_is_gone(server):
    a, b = pair(server, "wal_keep_size = 0")
    a.run("demote")
    b.run("demote")
    a.run("promote", token=11)
    b.run("promote", token=12)
    assert a.sql("SELECT max(timeline) FROM tenure.epochs") == b.sql("SELECT max(timeline) FROM tenure.epochs")
    assert "the-leader is no longer the primary" in a.attempt("follow", leader=b, token=13)[2]
    assert a.numbers()[0] == 11
    assert a.follow(b, 12).endswith("clone")

    a.run("demote")
    for row in (2, 3):
        b.sql(ALONE, f"INSERT INTO numbers VALUES ({row})", "SELECT pg_switch_wal()", "CHECKPOINT")
    assert a.follow(b, 12).endswith("clone")
    holds(a, 1, 2, 3)


def test_hooks_work_on_a_full_server_and_data_from_before_them_has_the_epoch_0(server):
    a, b = pair(server, "max_connections = 4")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(contextlib.closing(a.connect())) for _ in range(4)]
        with pytest.raises(psycopg.OperationalError, match="too many clients"):
            a.connect()
        assert a.numbers()[0] == 10
        assert b.follow(a, 10).endswith("stream")
        clients[0].execute("DROP SCHEMA tenure CASCADE")
        a.run("demote")
    assert a.numbers()[0] == 0
    assert a.position() == b.position()
    b.run("promote", token=11)
    a.follow(b, 11)
    holds(a, 1)
