"""`tenure dev` as a person at a terminal uses it."""

import pty
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tenure.cli import dev as dev_command
from tests.support.apps import TENURE, Program
from tests.support.laptop import workload, write
from tests.support.waiting import wait_for


def test_a_person_can_quit_a_group_that_a_bad_hook_keeps_from_starting(tmp_path):
    file = write(tmp_path, workload(command=["sleep", "600"]), hooks={"promote": {"exec": {"command": ["false"]}}})
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "tenure", "dev", "--members", "1", "-f", file]
    with (
        open(keyboard, "wb", buffering=0) as keys,
        open(terminal, "rb") as stdin,
        (output := tmp_path / "output").open("w") as stdout,
        subprocess.Popen(command, stdin=stdin, stdout=stdout) as dev,
    ):
        try:
            keys.write(b"kill member-1\n")
            wait_for(lambda: "still starting" in output.read_text(), "an answer", 60)
            wait_for(lambda: "the hook promote of member-1 failed" in output.read_text(), "the hook's error", 60)
            keys.write(b"quit\n")
            assert dev.wait(30) == 0
        finally:
            dev.terminate()


def test_a_program_that_never_stops_logging_does_not_hide_the_addresses():
    command = [*TENURE, "dev", "--members=1", "--", "sh", "-c", "for n in $(seq 3000); do echo $n; sleep 0.02; done"]
    with Program(command, stdin=subprocess.PIPE) as dev:
        dev.expect("member-1 leads main")
        first, since = dev.expect("member-1  TENURE_AGENT_URL="), len(dev.lines)
        print(file=dev.process.stdin, flush=True)
        assert dev.expect("member-1  TENURE_AGENT_URL=", since) == first
        print("quit", file=dev.process.stdin, flush=True)
        assert dev.process.wait(30) == 0


@pytest.mark.parametrize(
    ("line", "logs_until", "waited"), [("Note: a | b", 0, 0), ("member-1 | a", 0.5, 0.6), ("member-1/app | a", 9, 2)]
)
def test_the_addresses_wait_for_a_pause_in_the_logs_but_not_for_ever(line, logs_until, waited, monkeypatch, capsys):
    def sleep(seconds):
        time.now += seconds
        if time.now < logs_until:
            console.say(line)

    time, console = SimpleNamespace(now=0.0, sleep=sleep), dev_command._Console()
    monkeypatch.setattr(dev_command, "time", time)
    monkeypatch.setattr(dev_command, "clock", SimpleNamespace(now=lambda: time.now))
    console.say(line)
    console.await_pause()
    assert time.now == pytest.approx(waited)
    assert capsys.readouterr().out.startswith(line)  # with no escape codes, since this is no terminal
