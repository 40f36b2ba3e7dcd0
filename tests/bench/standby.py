"""What a `runOnLeader` standby costs: the runner as a pod gets it, and what its agent needs more. No cluster.

.venv/bin/python -m tests.bench.standby
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tenure.common.runner_protocol import ON_LEADER, runner_command
from tests.support.agents import Group
from tests.support.raft import RaftCluster

SETTLE = 3.0


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 2**20


def main():
    with tempfile.TemporaryDirectory() as name, RaftCluster(directory := Path(name), size=1, tls=True) as ensemble:
        volume = directory / "volume"
        subprocess.run([sys.executable, "-m", "tenure.runner.bundle", volume], check=True)
        with Group(ensemble, directory) as group:
            _, plain, standby = group.agents
            commands = json.dumps([{"container": "app"}])
            standby.command += ["--runners=app", f"--runner-sockets={volume}", f"--leader-commands={commands}"]
            with subprocess.Popen([*runner_command(str(volume), "app", ON_LEADER), "true"]) as runner:
                try:
                    group.start()
                    time.sleep(SETTLE)
                    own, more = resident_mib(runner.pid), standby.resident_mib() - plain.resident_mib()
                finally:
                    runner.terminate()
        size = sum(file.stat().st_size for file in volume.rglob("*")) / 2**20
    print(f"runner {own:.1f} MiB resident + agent {more:.1f} MiB more = {own + more:.1f} MiB; {size:.0f} MiB on disk")


if __name__ == "__main__":
    main()
