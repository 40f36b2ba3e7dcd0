"""`tenure run`, with real process trees."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.apps import TENURE, Group, Program, is_alive, on_both_at_once
from tests.support.runners import STUBBORN, survivors
from tests.support.waiting import wait_for

POLITE = """
trap 'echo "stopping $TENURE_TOKEN"; exit 7' TERM
trap 'echo reloaded' HUP
echo "started $TENURE_TOKEN"
while :; do sleep 0.05; done 2>/dev/null
"""


def run(url, script, *flags, **options):
    return Program([*TENURE, "run", *flags, "--", "sh", "-c", script], url, **options)


@on_both_at_once
@pytest.mark.parametrize("fault", ["frozen agent", "transfer"])
def test_a_tree_that_ignores_sigterm_is_dead_before_the_next_tenure(backend, fault):
    with Group(backend, lease=1.5, processes=fault == "frozen agent") as group:
        leader = group.leader()
        with run(group.urls[leader], STUBBORN, "--grace", "10s" if fault == "frozen agent" else "300ms") as program:
            token = int(program.expect("started")[1])
            assert survivors(program)
            if fault == "transfer":
                group.http(leader, "POST", "/v1/resign/main")
            else:
                os.kill(group.pids[leader], signal.SIGSTOP)
            wait_for(lambda: group.record().token > token, "the next tenure", interval=0.002)
            assert survivors(program) == []
            assert program.process.poll() is None


def test_the_tree_is_dead_before_the_next_tenure_if_tenure_run_and_its_reaper_are_frozen():
    with Group(lease=1.5) as group, run(group.urls[leader := group.leader()], STUBBORN) as program:
        _, token, reaper = program.expect("started")
        program.freeze()
        os.kill(int(reaper), signal.SIGSTOP)
        group.http(leader, "POST", "/v1/resign/main")
        wait_for(lambda: group.record().token > int(token), "the next tenure", interval=0.002)
        assert survivors(program) == []


SLOW_TO_STOP = """
trap 'echo stopping; read line; echo stopped; exit' TERM
echo "started $TENURE_TOKEN"
while :; do sleep 0.05; done 2>/dev/null
"""


def test_a_planned_handover_renews_the_lease_through_the_grace():
    with Group(lease=1.5) as group:
        leader = group.leader()
        with run(group.urls[leader], SLOW_TO_STOP, "--grace", "1m", stdin=subprocess.PIPE) as program:
            token = int(program.expect("started")[1])
            group.http(leader, "POST", "/v1/resign/main")
            program.expect("stopping")
            after_the_lease = group.ask(group.other(leader), query=f"token={token}&waitMs=2500")
            assert (after_the_lease["leader"], after_the_lease["token"]) == (leader, token)
            assert group.http(leader, "PUT", f"/v1/data/cursor?token={token}").status == 204
            program.process.stdin.close()
            program.expect("stopped")
            assert group.leader(timeout=20) == group.other(leader)


def test_the_tree_is_dead_before_the_next_tenure_if_the_agent_freezes_during_the_grace():
    with Group(lease=1.5, processes=True) as group:
        leader = group.leader()
        with run(group.urls[leader], STUBBORN, "--grace", "1m") as program:
            token = int(program.expect("started")[1])
            group.http(leader, "POST", "/v1/resign/main")
            group.ask(group.other(leader), query=f"token={token}&waitMs=500")
            os.kill(group.pids[leader], signal.SIGSTOP)
            wait_for(lambda: group.record().token > token, "the next tenure", interval=0.002)
            assert survivors(program) == []


def test_an_election_that_differs_from_a_declared_one_only_in_case_ends_the_command():
    with (
        Group(members=1) as group,
        run(group.urls["member-1"], POLITE, "--election=Main", stderr=subprocess.STDOUT) as program,
    ):
        assert program.process.wait(30) == 1
        assert "only in letter case" in " ".join(program.expect("Error:"))


def test_a_log_that_nobody_reads_does_not_keep_the_tree_alive():
    with Group(lease=1.5) as group:
        leader = group.leader()
        with (
            run(group.urls[leader], STUBBORN, "--grace=300ms", stderr=subprocess.PIPE) as program,
            program.process.stderr as log,
        ):
            token = int(program.expect("started")[1])
            with open(f"/proc/self/fd/{log.fileno()}", "wb", buffering=0) as pipe:
                os.set_blocking(pipe.fileno(), False)
                while pipe.write(bytes(4096)) or pipe.write(b"."):
                    pass
            group.http(leader, "POST", "/v1/resign/main")
            wait_for(lambda: group.record().token > token, "the next tenure", interval=0.002)
            assert survivors(program) == []


@pytest.mark.parametrize("victim", ["tenure run", "its process group", "the reaper"])
def test_the_tree_dies_with_whatever_watches_over_it(victim):
    with Group(members=1) as group, run(group.urls["member-1"], STUBBORN, start_new_session=True) as program:
        pid, reaper = program.process.pid, int(program.expect("started")[2])
        assert len(survivors(program)) == 4
        os.kill({"tenure run": pid, "its process group": -pid, "the reaper": reaper}[victim], signal.SIGKILL)
        wait_for(lambda: not survivors(program) and not is_alive(reaper), "the tree to die")
        assert program.process.wait(20) in (-9, 137)


def test_the_command_follows_the_lead_from_member_to_member():
    with Group() as group:
        group.open("workers/a")
        with run(group.urls["member-1"], POLITE, "--election", "workers/a") as one:
            token = int(one.expect("started")[1])
            with run(group.urls["member-2"], POLITE, "--election", "workers/a") as two:
                one.process.send_signal(signal.SIGHUP)
                one.expect("reloaded")
                assert two.lines == []
                one.process.terminate()
                assert one.process.wait(20) == 7
                assert two.expect("started")[1] == str(token + 1)
                group.depose("workers/a")
                two.expect(f"started {token + 2}")
                assert two.lines == [f"started {token + 1}", f"stopping {token + 1}", f"started {token + 2}"]


def test_a_command_that_fails_gives_its_status_and_the_lead_away_and_leaves_nothing():
    with Group() as group:
        leader = group.leader()
        with run(group.urls[leader], STUBBORN.replace("wait", "exit 3"), "--grace", "100ms") as program:
            assert program.process.wait(30) == 3
            program.expect("started")
            assert survivors(program) == []
        assert group.leader(timeout=20) == group.other(leader)


def test_a_command_is_not_started_if_its_tenure_ended_while_it_was_being_launched():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.send(b'{"type": "extend", "stop_at": 1e18, "kill_at": 1e18}\n{"type": "stop"}\n')
        command = [sys.executable, "-m", "tenure.runner.reaper", str(theirs.fileno()), "/no/such/program"]
        result = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True, timeout=30)
        assert (result.stderr, json.loads(ours.recv(100))["status"]) == (b"", 0)  # an attempt would have failed aloud


def test_arguments_reach_the_command_as_they_are():
    arguments = ["--help", "$(id); a b", "", "é", "--"]
    with Group(members=1) as group:
        command = [*TENURE, "run", sys.executable, "-c", "import sys; print(sys.argv[1:])", *arguments]
        with Program(command, group.urls["member-1"]) as program:
            assert (program.process.wait(30), " ".join(program.expect("["))) == (0, str(arguments))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["no-such-program"], "'no-such-program' is not a program"), (["--election", "a//b", "true"], "empty segment")],
)
def test_a_mistake_is_reported_at_once_and_in_one_line(arguments, cause):
    with Group(members=1) as group:
        command = [*TENURE, "run", "--agent-url", group.urls["member-1"], *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (result.returncode, result.stderr.count("\n"), cause in result.stderr) == (1, 1, True)
