"""The recipes in examples/, and their scripts on loopback with no Tenure: a test runs each hook itself."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import redis
import yaml

from tests.support.versions import ROOT
from tests.support.waiting import wait_for

# Whatever treats this as shell, SQL or configuration text breaks on it.
PASSWORD = """a 'b" \\c:$(d); `e` #f"""
# PostgreSQL refuses to run as root.
_USER = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def manifests(example):
    files = sorted((ROOT / "examples" / example).glob("*.yaml"))
    return [body for file in files for body in yaml.safe_load_all(file.read_text())]


def scripts(example):
    return next(body["data"] for body in manifests(example) if body["kind"] == "ConfigMap")


class Server:
    """One member: its own loopback address, and a directory that stands for its volumes."""

    def __init__(self, settings=""):
        self.address = "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3))
        self.home = Path(tempfile.mkdtemp(prefix="recipe-"))
        self.data, self._process = self.home / "data", None
        for name in ("scripts", "data", "run"):
            (self.home / name).mkdir()
        for name, text in scripts(self.EXAMPLE).items():
            own = self.LISTEN.format(self.address) + "\n" + settings if name == self.SETTINGS else ""
            (self.home / "scripts" / name).write_text(text + own)
            (self.home / "scripts" / name).chmod(0o755)
        for path in [self.home, *self.home.iterdir()] if _USER else []:
            os.chown(path, _USER["user"], _USER["group"])

    def spawn(self, script, *arguments, token=0, leader=None, **streams):
        variables = {"PATH": "/usr/bin:/bin", "TENURE_TOKEN": str(token), **self.variables}
        variables |= {"TENURE_LEADER": "the-leader", "TENURE_LEADER_ADDRESS": leader.address if leader else ""}
        command = [self.home / "scripts" / script, *arguments]
        options = {"cwd": self.data, "env": variables, "stdin": subprocess.DEVNULL, "text": True}
        return subprocess.Popen(command, start_new_session=True, **options, **streams, **_USER)

    def attempt(self, script, *arguments, **hook):
        """(exit status, output, errors)"""
        with self.spawn(script, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **hook) as process:
            try:
                output, errors = process.communicate(timeout=60)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        return process.returncode, output.strip(), errors

    def run(self, script, *arguments, **hook):
        status, output, errors = self.attempt(script, *arguments, **hook)
        assert status == 0, f"{script}: {output}{errors}\n{self.log[-2000:]}"
        return output

    @property
    def log(self):
        return (self.home / "log").read_text()

    def start(self):
        with (self.home / "log").open("a") as log:
            self._process = self.spawn("start", stdout=log, stderr=log)
        return self

    def position(self):
        """The first answer of the hook."""
        return wait_for(lambda: self.attempt("position")[1], "a position", 30)

    def numbers(self):
        return tuple(map(int, self.position().split()))

    def follow(self, leader, token):
        """Returns what the hook printed, once the leader's epoch has arrived."""
        output = self.run("follow", leader=leader, token=token)
        wait_for(lambda: self.position().startswith(f"{token} "), f"the epoch {token}", 30)
        return output

    def processes(self):
        """All that the container would hold, parents first."""
        found = [self._process.pid] if self._process.poll() is None else []
        for pid in found:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                found += map(int, _read(children).split())
        return found

    def process(self, title):
        return next(pid for pid in self.processes() if title in _read(Path(f"/proc/{pid}/cmdline")))

    def exit_status(self):
        return self._process.wait(30)

    def stop(self):
        self._process.terminate()
        assert self.exit_status() == 0, self.log[-2000:]
        return self

    def crash(self):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in self.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        self._process.wait()
        return self

    def wipe(self):
        for path in self.data.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return self

    def close(self):
        """A killed PostgreSQL would leave its shared memory behind, so the server gets time to end."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self.crash()
        shutil.rmtree(self.home, ignore_errors=True)


def _read(path):
    """Nothing, if the process has ended."""
    try:
        return path.read_text()
    except OSError:
        return ""


class Postgres(Server):
    EXAMPLE, SETTINGS = "postgresql", "postgresql.conf"
    # A killed server would leave the default kind of segment in /dev/shm.
    LISTEN = "listen_addresses = '{}'\ndynamic_shared_memory_type = mmap"

    @property
    def variables(self):
        paths = {"PGDATA": str(self.data / "pgdata"), "PGHOST": str(self.home / "run")}
        return paths | {"PGUSER": "postgres", "POSTGRES_PASSWORD": PASSWORD}

    def connect(self, password=PASSWORD):
        return psycopg.connect(host=self.address, user="postgres", password=password, autocommit=True)

    def sql(self, *statements):
        """The first column of the last statement's rows."""
        with self.connect() as connection:
            for statement in statements:
                cursor = connection.execute(statement)
            return [row[0] for row in cursor] if cursor.description else None


class Redis(Server):
    EXAMPLE, SETTINGS, LISTEN = "redis-replicated", "redis.conf", "bind {}"

    @property
    def variables(self):
        return {"REDISCLI_AUTH": PASSWORD}

    def connect(self, password=PASSWORD):
        return redis.Redis(self.address, password=password, decode_responses=True, single_connection_client=True)

    def call(self, *command):
        with self.connect() as client:
            return client.execute_command(*command)
