"""The member's app in a chaos run, on the standard library alone. It logs all that it hears and does as JSON lines.

It serves HTTP on 8080, asks its agent who leads, reads the shared record, and appends to it with its token.
It is careless on purpose: once deposed, it goes on appending for a while, and only the fence can stop it.
"""

import json
import os
import signal
import threading
import time
from http.client import HTTPConnection, HTTPException
from socketserver import StreamRequestHandler, ThreadingTCPServer

POD, GROUP = os.environ["POD"], os.environ["GROUP"]
LOG = os.open(os.environ["LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
KEPT_ENTRIES = 16
CARELESS_APPENDS = 8
belief = {"token": None, "appends": 0}


def log(event, **fields):
    entry = {"event": event, "time": time.time(), "pod": POD, "group": GROUP, **fields}
    os.write(LOG, json.dumps(entry).encode() + b"\n")


def call(agent, method, path, body=None):
    """No timeout: a call that a frozen agent answers late is one that the checker wants to see."""
    try:
        agent.request(method, path, body)
        response = agent.getresponse()
        return response.status, response.read()
    except (OSError, HTTPException):
        agent.close()
        return None, b""


def ask(agent):
    asked = time.time()
    status, body = call(agent, "GET", "/v1/elections/main")
    if status == 200:
        answer = json.loads(body)
        log("answer", asked=asked, **answer)
        if answer["isLeader"]:
            belief.update(token=answer["token"], appends=CARELESS_APPENDS)


def read_and_append(agent):
    asked = time.time()
    status, body = call(agent, "GET", "/v1/data/record")
    if status not in (200, 404):
        return
    record = json.loads(body) if status == 200 else []
    log("read", asked=asked, entry=record[-1] if record else None)
    if belief["appends"] > 0:
        belief["appends"] -= 1
        token, entry = belief["token"], f"{POD}/{time.time_ns()}"
        log("append", entry=entry, token=token)
        status, _ = call(agent, "PUT", f"/v1/data/record?token={token}", json.dumps([*record, entry][-KEPT_ENTRIES:]))
        log("appended", entry=entry, status=status)


def repeat(step, pause):
    agent = HTTPConnection("127.0.0.1", 4040)
    while True:
        step(agent)
        time.sleep(pause)


class Handler(StreamRequestHandler):
    """A client's path is /KIND/SENT/NAME: its kind of connection, when it sent the request, and a unique name.

    The kind is `new`, `kept`, or `parsed` for a kept one through the port whose gate knows HTTP.

    /bulk/BYTES is for floods, and is not logged.
    """

    def handle(self):
        try:
            while line := self.rfile.readline():
                fields = list(iter(lambda: self.rfile.readline().strip(), b""))
                path, body = line.split()[1].decode(), POD.encode()
                if path.startswith("/bulk/"):
                    body = bytes(int(path.removeprefix("/bulk/")))
                elif path != "/healthz":
                    _, kind, sent, name = path.split("/")
                    tokens = [int(field.split()[1]) for field in fields if field.startswith(b"Tenure-Token:")]
                    log(
                        "request",
                        sent=float(sent),
                        name=name,
                        kept=kind != "new",
                        parsed=kind == "parsed",
                        tokens=tokens,
                    )
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        except ConnectionError:
            pass


class Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
threading.Thread(target=repeat, args=(ask, 0.1), daemon=True).start()
threading.Thread(target=repeat, args=(read_and_append, 0.3), daemon=True).start()
Server(("", 8080), Handler).serve_forever(60)
