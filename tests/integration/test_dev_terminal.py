"""`tenure dev` with a terminal as its input."""

import pty
import subprocess
import sys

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
