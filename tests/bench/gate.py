"""The gate's speed beside single-threaded HAProxy in TCP mode and in HTTP mode, its memory, and what it withstands.

    python -m tests.bench.gate [--seconds 2] [--rounds 3] [--only PART...] [--last-release]

It runs in a network namespace of its own, between addresses such as pods have. On 127.x Linux reuses ports that are in
TIME_WAIT, which would hide a gate that runs out of them.

speed      The client is wrk and the app is a second HAProxy that answers by itself. Rounds alternate between proxies.
http       The same on a port with `appProtocol: http`, beside HAProxy in HTTP mode, which also sets a header.
memory     Idle, and with many connections and slow clients.
sustained  750 new connections a second to nginx, for two minutes. None may fail.
throttled  Floods and overload, with the agent held to 100m of CPU. No tenure may end.
"""

import argparse
import json
import os
import re
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from tenure.agent.gate.limits import SPARE_FILES
from tenure.election.records import Declared
from tests.bench import gate_loads
from tests.bench.gate_loads import NETWORK, cpu_seconds
from tests.support.agents import Group
from tests.support.raft import RaftCluster
from tests.support.release import release_environment
from tests.support.waiting import wait_for

APP, SOURCE, GATE, BULK_GATE, PEER, BULK_PEER, NGINX, NGINX_GATE, HTTP_GATE, HTTP_PEER = range(21011, 21021)
# On a pod's address a gate listens on every address, so the follower needs numbers of its own.
FORWARDING_GATE, FORWARDING_BULK_GATE = GATE + 100, BULK_GATE + 100
PARTS = ("memory", "speed", "http", "sustained", "throttled")
GATES = [
    {"name": "http", "port": GATE, "targetPort": APP},
    {"name": "bulk", "port": BULK_GATE, "targetPort": SOURCE},
    {"name": "nginx", "port": NGINX_GATE, "targetPort": NGINX},
    {"name": "parsed", "port": HTTP_GATE, "targetPort": APP, "appProtocol": "http"},
]
# Fewer where the hard limit on open files leaves the agent no room for 10,000.
CONNECTIONS = min(10_000, (resource.getrlimit(resource.RLIMIT_NOFILE)[1] - SPARE_FILES) // 2)

HAPROXY = """
global
  nbthread 1
  maxconn {most}
defaults
  timeout connect 5s
  timeout client 5m
  timeout server 5m
"""
APP_CONFIG = """
frontend app
  mode http
  bind {host}:{app}
  http-request return status 200 content-type text/plain string hello
"""
PEER_CONFIG = """
listen requests
  bind {host}:{peer}
  server app {host}:{app}
listen parsed
  mode http
  bind {host}:{http_peer}
  http-request set-header Tenure-Token 1
  server app {host}:{app}
listen bulk
  bind {host}:{bulk_peer}
  server source {host}:{source}
"""
NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{ access_log off; server {{ listen {host}:{port}; return 200 hello; }} }}
"""
SEND_FOR_EVER = """
import socket, sys, threading
block = bytes(1 << 20)
def send(sock):
    try:
        while True:
            sock.sendall(block)
    except OSError:
        sock.close()
listener = socket.create_server((sys.argv[1], int(sys.argv[2])), backlog=1024)
while True:
    threading.Thread(target=send, args=(listener.accept()[0],), daemon=True).start()
"""


def wrk(host, port, seconds, *options):
    command = ["wrk", "-t1", f"-d{seconds}s", "--latency", *options, f"http://{host}:{port}/"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Socket errors" not in report and "Non-2xx" not in report, report
    median, unit = re.search(r"50%\s+([\d.]+)(us|ms|s)", report).groups()
    count, rate = re.search(r"(\d+) requests in", report)[1], re.search(r"Requests/sec:\s+([\d.]+)", report)[1]
    return int(count), float(rate), float(median) * {"us": 1, "ms": 1e3, "s": 1e6}[unit]


def download(host, port, seconds):
    buffer, total, began = bytearray(1 << 20), 0, time.monotonic()
    with socket.create_connection((host, port)) as sock:
        while (elapsed := time.monotonic() - began) < seconds:
            total += sock.recv_into(buffer)
    return total / 2**20, total / 2**20 / elapsed


def speed(proxies, host, seconds, rounds, http=False):
    """`proxies` is {name: (processes, host, port for requests, port for bulk)}. With `http` there is no bulk."""

    def added_latency(at, port, _):
        count, _, through = wrk(at, port, 1, "-c1")
        return count, through - wrk(host, APP, 1, "-c1")[2]

    trials = {
        "requests/s, open connections": lambda at, port, _: wrk(at, port, seconds, "-c32")[:2],
        "new connections/s": lambda at, port, _: wrk(at, port, seconds, "-c32", "-H", "Connection: close")[:2],
        "bulk MiB/s": lambda at, _, port: download(at, port, seconds),
        "added latency, median us": added_latency,
    }
    if http:
        trials = {f"HTTP {title}": trial for title, trial in trials.items() if not title.startswith("bulk")}
    results = {}
    for title, trial in trials.items():
        samples = {name: [] for name in proxies}
        for _ in range(rounds):
            for name, (processes, *where) in proxies.items():
                before = sum(map(cpu_seconds, processes))
                count, figure = trial(*where)
                samples[name].append((figure, 1e6 * (sum(map(cpu_seconds, processes)) - before) / count))
        row = results[title] = {
            name: list(map(statistics.median, zip(*each, strict=True))) for name, each in samples.items()
        }
        cells = "  ".join(f"{name} {figure:.0f} ({cpu:.0f} us CPU each)" for name, (figure, cpu) in row.items())
        ratios = "  ".join(f"{name}/haproxy {row[name][0] / row['haproxy'][0]:.2f}" for name in ("gate", "forwarded"))
        print(f"{title}: {cells}  {ratios}", flush=True)
    return results


def idle(group):
    before, began = [cpu_seconds(agent.process) for agent in group.agents], time.monotonic()
    time.sleep(10)
    results = {}
    for role, agent, cpu in zip(("leader", "follower"), group.agents, before, strict=True):
        share = 100 * (cpu_seconds(agent.process) - cpu) / (time.monotonic() - began)
        results[f"idle {role}"] = {"MiB": agent.resident_mib(), "percent of a core": share}
        print(f"idle {role}, scraped once: {agent.resident_mib():.1f} MiB, {share:.2f}% of a core", flush=True)
    return results


def memory(group):
    (leader, follower), results = group.agents, {}

    def hold(title, agent, port, count):
        with ExitStack() as stack:
            for _ in range(count):
                sock = stack.enter_context(socket.socket())
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                sock.settimeout(20)
                sock.connect((agent.address, port))
                sock.sendall(b"GET / HTTP/1.1\r\nHost: app\r\n\r\n")
                assert sock.recv(1000)
            time.sleep(1)
            assert agent.gauge("open_connections") == count
            results[title] = agent.resident_mib()
            print(f"{title}: {results[title]:.1f} MiB", flush=True)
        wait_for(lambda: not any(each.gauge("open_connections") for each in group.agents), "the connections to end")

    hold("1 client that reads nothing", leader, BULK_GATE, 1)
    hold("100 clients that read nothing", leader, BULK_GATE, 100)
    hold(f"{CONNECTIONS} connections", leader, GATE, CONNECTIONS)
    hold("1000 forwarded connections", follower, FORWARDING_GATE, 1000)
    hold("100 forwarded clients that read nothing", follower, FORWARDING_BULK_GATE, 100)
    return results


def saturate(group, seconds):
    """The lease must be renewed however busy the gate is."""
    leader = group.agents[0]
    _, rate, _ = wrk(leader.address, GATE, seconds, "-c4000", "--timeout", "20s")
    print(f"requests/s, 4000 busy connections: {rate:.0f}", flush=True)
    return {"requests/s, 4000 busy connections": rate}


def enter_own_network():
    """Starts this program again in a new network namespace, where every address of NETWORK is its own."""
    if not os.environ.get("IN_OWN_NETWORK"):
        setup = f'ip link set lo up && ip address add {NETWORK}.1/24 dev lo && exec "$@"'
        command = ["unshare", "--net", "--map-root-user", "sh", "-c", setup, "sh", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {"IN_OWN_NETWORK": "1"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=PARTS, nargs="+")
    parser.add_argument("--sustain", type=int, default=120, help="seconds")
    parser.add_argument("--last-release", action="store_true", help="measure its agents, for comparison")
    options = parser.parse_args()
    enter_own_network()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ensemble = stack.enter_context(RaftCluster(directory / "raft", size=1, tls=True))
        group = stack.enter_context(
            Group(ensemble, directory, "ab", GATES, NETWORK, lease_ms=2000, elections=(Declared(name="main"),))
        )
        leader, follower = group.agents
        follower.command.append("--gates=" + json.dumps([gate | {"port": gate["port"] + 100} for gate in GATES]))
        host = leader.address
        if options.last_release:
            leader.environment = follower.environment = release_environment()

        def spawn(*command):
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)
            return process

        def haproxy(name, config, at, port, most):
            ports = {"app": APP, "source": SOURCE, "peer": PEER, "bulk_peer": BULK_PEER, "http_peer": HTTP_PEER}
            (directory / name).write_text((HAPROXY + config).format(host=at, most=most, **ports))
            process = spawn("haproxy", "-db", "-f", directory / name)

            def listens():
                with suppress(OSError), socket.create_connection((at, port)):
                    return True

            wait_for(listens, name)
            return process

        haproxy("app", APP_CONFIG, host, APP, CONNECTIONS + 100)
        haproxy("standby", APP_CONFIG, follower.address, APP, 100)
        spawn(sys.executable, "-c", SEND_FOR_EVER, host, str(SOURCE))
        (directory / "nginx.conf").write_text(NGINX_CONFIG.format(host=host, port=NGINX))
        spawn("nginx", "-e", "stderr", "-p", directory, "-c", directory / "nginx.conf")
        peer = haproxy("peer", PEER_CONFIG, host, PEER, 1000)
        group.start(apps=False).open_elections()

        results, token = {}, leader.gauge("token")
        parts, both = options.only or PARTS, [follower.process, leader.process]
        if "memory" in parts:
            results |= idle(group) | memory(group)
        if "speed" in parts:
            proxies = {
                "haproxy": ([peer], host, PEER, BULK_PEER),
                "gate": ([leader.process], host, GATE, BULK_GATE),
                "forwarded": (both, follower.address, FORWARDING_GATE, FORWARDING_BULK_GATE),
            }
            results |= speed(proxies, host, options.seconds, options.rounds) | saturate(group, 5)
        if "http" in parts and not options.last_release:
            proxies = {
                "haproxy": ([peer], host, HTTP_PEER, None),
                "gate": ([leader.process], host, HTTP_GATE, None),
                "forwarded": (both, follower.address, HTTP_GATE + 100, None),
            }
            results |= speed(proxies, host, options.seconds, options.rounds, http=True)
        if "sustained" in parts:
            results |= gate_loads.sustained(leader, NGINX_GATE, options.sustain)
        if "throttled" in parts:
            results |= gate_loads.throttled(leader, follower, (GATE, BULK_GATE, FORWARDING_BULK_GATE), CONNECTIONS)
        assert leader.gauge("leader") and leader.gauge("token") == token, "the load ended the tenure"
    (out := Path(__file__).parents[2] / "out").mkdir(exist_ok=True)
    (out / "gate.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
