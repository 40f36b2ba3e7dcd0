"""The injected runner as a real process, with the agent's end of its link."""

import asyncio
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from tenure.agent import commands
from tenure.common.runner_protocol import ALWAYS, ON_LEADER, runner_command
from tenure.runner.processes import ProcessTable
from tests.support.apps import is_alive
from tests.support.runners import Container, shell
from tests.support.waiting import eventually, wait_for

APP = shell('echo "started $$"; exec sleep 120')


class Pod:
    """A container and an agent, each of which can be restarted."""

    def __init__(self, directory, stack):
        self.directory, self._stack, self._agent = Path(directory), stack, AsyncExitStack()
        stack.push_async_callback(self._agent.aclose)

    async def start_agent(self):
        await self._agent.aclose()
        self.runner = (await self._agent.enter_async_context(commands.listening(self.directory, ["app"])))["app"]

    def start_container(self):
        self.container = self._stack.enter_context(Container(self.directory, ALWAYS, APP, cwd=self.directory))

    async def run(self, script, **options):
        return await self.runner.run(shell(script), {}, **{"timeout": 20} | options)

    async def pids(self):
        file = self.directory / "pids"
        return list(map(int, await eventually(lambda: file.exists() and file.read_text().split(), "the hook's start")))


@pytest.fixture
async def pod():
    async with AsyncExitStack() as stack:
        pod = Pod(stack.enter_context(tempfile.TemporaryDirectory()), stack)
        await pod.start_agent()
        pod.start_container()
        await eventually(lambda: pod.container.said("started"), "the app's start")
        yield pod


HANGS = "trap '' TERM; (sleep 120 & echo $! >orphan); setsid sleep 120 & echo $$ $! $(cat orphan) >p; mv p pids; wait"


async def test_a_hook_gets_its_variables_as_text_and_its_output_and_status_come_back(pod):
    name = "$(touch pwned); 'é'"
    result = await pod.runner.run(shell('echo "$NAME"; echo oops >&2; exit 3'), {"NAME": name}, timeout=20)
    assert (result.status, result.error, result.stdout) == (3, "exited with status 3", f"{name}\n")
    assert sorted(result.tail.splitlines()) == [name, "oops"]
    assert (await pod.run("cat; printf '\\377'")).stdout == "\ufffd"  # it has no input to wait for
    assert pod.container.lines[1:] == []


async def test_a_hooks_arguments_are_not_expanded(pod):
    assert (await pod.runner.run(["echo", "$(NAME)", "$$"], {"NAME": "x"}, timeout=20)).stdout == "$(NAME) $$\n"


async def test_the_runners_command_line_does_not_show_the_apps(pod):
    assert Path(f"/proc/{pod.container.process.pid}/cmdline").read_bytes().rstrip(b"\0") == b"tenure-runner"


async def test_a_script_that_cannot_run_is_reported_with_the_cause(pod):
    (pod.directory / "plain").write_text("#!/bin/sh\n")
    (pod.directory / "windows").write_text("#!/bin/sh\r\n")
    (pod.directory / "windows").chmod(0o755)
    for name, cause in [("missing", "no such file"), ("plain", "not executable"), ("windows", "CRLF")]:
        error = (await pod.runner.run([f"./{name}"], {}, timeout=20)).error
        assert error.startswith(f"cannot run './{name}'") and cause in error


async def test_a_hook_that_prints_without_end_is_killed_and_its_last_lines_are_kept(pod):
    result = await pod.run("yes 1 2")
    assert (result.error, len(result.tail)) == ("printed more than 8 MiB", 4096)


@pytest.mark.parametrize("end", ["timeout", "cancellation", "restart of the agent"])
async def test_a_hook_that_hangs_is_dead_with_all_that_it_started_before_the_next_one_runs(pod, end):
    hook = asyncio.create_task(pod.run(HANGS, timeout=1 if end == "timeout" else 60))
    pids = await pod.pids()
    if end == "cancellation":
        hook.cancel()
    elif end != "timeout":
        await pod.start_agent()
    assert (await pod.run(f"for p in {' '.join(map(str, pids))}; do test ! -e /proc/$p || exit; done")).error == ""
    if end == "timeout":
        assert hook.result().error == "timed out after 1s"


async def test_a_server_that_a_hook_started_lives_on_and_may_print(pod):
    script = "(while [ ! -e go ]; do sleep 0.02; done; head -c 1000000 /dev/zero && touch printed) &"
    assert (await pod.run(script)).error == ""
    (pod.directory / "go").touch()
    await eventually((pod.directory / "printed").exists, "the server's output to be taken")


async def test_no_hook_runs_for_a_lower_token_even_from_a_new_agent(pod):
    start = pod.runner.app_start
    assert (await pod.run("true", token=8)).error == ""
    await pod.start_agent()
    assert "token 7 is lower than 8" in (await pod.run("touch ran", token=7)).error
    assert not (pod.directory / "ran").exists()
    assert [(await pod.run("true", token=token)).error for token in (8, None)] == ["", ""]
    assert pod.runner.app_start == start


async def test_the_agent_hears_of_a_restart_before_the_new_app_runs(pod):
    first, heard = pod.runner.app_start, []

    def changed():
        process = pod.container.process
        heard.append((pod.runner.app_start, process.poll() is None and ProcessTable().descendants(process.pid)))

    os.kill(int(pod.container.expect("started")[1]), signal.SIGKILL)
    await eventually(lambda: pod.runner.app_start is None, "the agent to hear of the end")
    assert pod.container.process.wait(20) == 137
    assert "is not running" in (await pod.run("true", timeout=0.01)).error
    pod.runner.subscribe(changed)
    pod.start_container()
    await eventually(lambda: pod.container.said("started"), "the app's start")
    assert heard == [(pod.runner.app_start, [])] and pod.runner.app_start not in (None, first)


async def test_a_second_process_cannot_take_the_runners_commands(pod):
    start = pod.runner.app_start
    reader, writer = await asyncio.open_unix_connection(pod.directory / "app.sock")
    assert await reader.read() == b""
    writer.close()
    assert (pod.runner.app_start, (await pod.run("echo $PPID")).stdout) == (start, f"{pod.container.process.pid}\n")


def test_with_no_agent_the_app_has_its_input_signals_and_exit_status(tmp_path):
    script = """for s in HUP USR1 WINCH; do trap "echo got $s" $s; done; trap 'exit 9' QUIT
        read line; echo "read $line"; while :; do sleep 0.02; done"""
    with Container(tmp_path, ALWAYS, shell(script), stdin=subprocess.PIPE) as container:
        with container.process.stdin as stdin:
            stdin.write("this\n")
        container.expect("read this")
        for name in ("HUP", "USR1", "WINCH"):
            container.process.send_signal(getattr(signal, f"SIG{name}"))
            container.expect(f"got {name}")
        container.process.send_signal(signal.SIGQUIT)
        assert container.process.wait(20) == 9


def test_the_app_is_in_the_foreground_of_the_containers_terminal(tmp_path):
    ours, theirs = pty.openpty()
    app = [
        sys.executable,
        "-S",
        "-c",
        "import os; os._exit(42 if os.tcgetpgrp(0) == os.getpgrp() == os.getpid() else 1)",
    ]
    runner = [sys.executable, "-m", "tenure.runner", tmp_path / "app.sock", ALWAYS]
    try:
        assert subprocess.run([*runner, *app], preexec_fn=lambda: os.login_tty(theirs), timeout=30).returncode == 42
    finally:
        os.close(ours), os.close(theirs)


@pytest.mark.parametrize("mode", [ALWAYS, ON_LEADER])
def test_a_command_that_is_missing_ends_the_container_at_once_even_on_a_standby(tmp_path, mode):
    with Container(tmp_path, mode, ["no-such-program"]) as container:
        assert container.process.wait(30) == 127
        container.expect("tenure: cannot run 'no-such-program': no such file")


def test_a_standby_ignores_a_reload_and_takes_any_signal_for_a_stop_once_its_pod_terminates(tmp_path):
    with socket.create_server(str(tmp_path / "app.sock"), family=socket.AF_UNIX) as agent:
        agent.settimeout(30)
        with Container(tmp_path, ON_LEADER, APP) as container, agent.accept()[0] as link, link.makefile() as lines:

            def still_answers():
                order = {"type": "run", "id": 1, "argv": ["true"], "variables": {}, "lane": "x"}
                link.sendall(json.dumps(order | {"stop_at": 1e9, "kill_at": 1e9}).encode() + b"\n")
                return json.loads(lines.readline())["status"] == 0

            lines.readline()
            container.process.send_signal(signal.SIGWINCH)
            assert still_answers()
            link.sendall(b'{"type": "terminating"}\n')
            assert still_answers()
            container.process.send_signal(signal.SIGWINCH)
            assert (container.process.wait(20), container.lines) == (0, [])


# The app leaves an orphan, and waits until the first process has reaped it.
REAPED = """
import os, sys, time
orphan, writer = os.pipe()
if os.fork() == 0:
    if pid := os.fork():
        os.write(writer, b"%d" % pid)
    os._exit(0)
os.wait()
path = b"/proc/" + os.read(orphan, 20)
while os.path.exists(path):
    time.sleep(0.01)
sys.stdout.buffer.write(b"%d " % os.getppid() + open("/proc/self/environ", "rb").read())
"""


def test_the_copy_runs_as_process_1_of_an_empty_root_whatever_the_images_variables(tmp_path):
    (tmp_path / "proc").mkdir()
    subprocess.run([sys.executable, "-m", "tenure.runner.bundle", tmp_path / ".tenure"], check=True, timeout=60)
    variables = {"LD_PRELOAD": "", "LD_DEBUG": "", "PYTHONHOME": "/none", "PYTHONSTARTUP": "/x", "LANG": "ja_JP.eucJP"}
    runner = runner_command("/.tenure", "app", ALWAYS)
    python = runner[1 : runner.index("-m")]  # the only program in this root
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", f"--root={tmp_path}", "--mount-proc"]
    result = subprocess.run([*unshare, *runner, *python, "-c", REAPED], env=variables, capture_output=True, timeout=60)
    assert result.stdout.decode() == "1 " + "".join(f"{name}={value}\0" for name, value in variables.items()), result


def test_the_runner_loads_no_library_that_the_image_preloads(tmp_path):
    subprocess.run([sys.executable, "-m", "tenure.runner.bundle", tmp_path], check=True, timeout=60)
    command = [*runner_command(str(tmp_path), "app", ALWAYS), "/bin/sh", "-c", "echo $PPID; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={"LD_PRELOAD": "libresolv.so.2"}, **pipes) as runner:
        assert int(runner.stdout.readline()) == runner.pid
        (app,) = wait_for(lambda: ProcessTable().descendants(runner.pid), "the app")
        loaded = ["libresolv" in Path(f"/proc/{pid}/maps").read_text() for pid in (runner.pid, app)]
        assert (loaded, is_alive(app)) == ([False, True], True)
