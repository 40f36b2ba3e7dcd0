"""wrk, urllib3, grpcio and websocket-client send without pause and without retries to each NAME=ADDRESS given.

They are steered by files in /control: requests of a second are added while `slow` is there, and `stop` ends them.
`report.json` is rewritten there all the time. Every request has a name of its own.
"""

import itertools
import json
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

import grpc
import urllib3
import websocket

TIMEOUT, LONGEST_RUN = 10, 900
CONTROL = Path("/control")
WRK_SCRIPT = """
local sent = 0
function init(arguments) prefix = arguments[1] end
function request() sent = sent + 1; return wrk.format("GET", "/" .. prefix .. sent) end
"""
numbers, stop = itertools.count(), threading.Event()
answers, latest, failures, closed_sockets = Counter(), {}, [], []


class Chat:
    """A handover ends a WebSocket. That is noted, and the next message opens another."""

    def __init__(self, service, address):
        self.service, self.address, self.socket, self.pod = service, address, None, None

    def __call__(self, name):
        if not self.socket:
            self.socket = websocket.create_connection(f"ws://{self.address}/{name}-opening", TIMEOUT)
            self.pod = None
        try:
            self.socket.send(name)
            pod = self.socket.recv()
        except (ConnectionError, websocket.WebSocketConnectionClosedException):
            closed_sockets.append(self.service)
            self.socket.shutdown()
            self.socket = None
            return None
        assert self.pod in (None, pod), "one WebSocket reached two pods"
        self.pod = pod
        return pod


def post(pool, name):
    answer = pool.request("POST", f"/{name}", body=b"hello", headers={"Tenure-Token": "999"})
    assert answer.status == 200, answer.status
    return answer.data.decode().strip()


def call(method, name):
    return method(name.encode(), timeout=TIMEOUT).decode()


def keep_sending(client, ask):
    while not stop.is_set() and len(failures) < 100:
        if client.startswith(("slow", "stream")) and not (CONTROL / "slow").exists():
            time.sleep(0.1)
            continue
        try:
            if pod := ask(f"{client}-{next(numbers)}"):
                latest[client] = pod
                answers[client] += 1
        except Exception as error:
            failures.append(f"{time.time():.3f} {client}: {error!r}")


def report(done=False):
    state = {"done": done, "answers": dict(answers), "latest": dict(latest), "failures": failures[:]}
    (CONTROL / "next.json").write_text(json.dumps(state | {"closed_sockets": Counter(closed_sockets[:])}))
    (CONTROL / "next.json").rename(CONTROL / "report.json")


(CONTROL / "wrk.lua").write_text(WRK_SCRIPT)
threads, wrks = [], {}
for service, address in (each.split("=") for each in sys.argv[1:]):
    http = partial(post, urllib3.HTTPConnectionPool(address, maxsize=4, retries=False, timeout=TIMEOUT))
    channel = grpc.insecure_channel(f"{address}:81", [("grpc.enable_retries", 0)])
    rpc = partial(call, channel.unary_unary("/App/Call"))
    clients = [("urllib3", http), ("grpcio", rpc)] * 2 + [("websocket", Chat(service, address))]
    clients += [("slow-urllib3", http), ("stream-urllib3", http), ("slow-grpcio", rpc)]
    threads += [threading.Thread(target=keep_sending, args=(f"{name}@{service}", ask)) for name, ask in clients]
    options = ["-t1", "-c2", f"-d{LONGEST_RUN}s", f"--timeout={TIMEOUT}s", f"--script={CONTROL}/wrk.lua"]
    command = ["wrk", *options, f"http://{address}:80/", "--", f"wrk@{service}-"]
    wrks[f"wrk@{service}"] = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

for thread in threads:
    thread.start()
until = time.monotonic() + LONGEST_RUN
while not (CONTROL / "stop").exists() and time.monotonic() < until:
    report()
    time.sleep(0.1)
stop.set()
for client, wrk in wrks.items():
    wrk.send_signal(signal.SIGINT)
    summary = wrk.communicate()[0]
    failures += [f"{client}: {line}" for line in re.findall(r"Socket errors.*|Non-2xx.*", summary)]
    answers[client] = int(re.search(r"(\d+) requests in", summary)[1])
for thread in threads:
    thread.join()
report(done=True)
time.sleep(LONGEST_RUN)  # a DaemonSet would start it again
