"""Stands between one operator replica and the API server, and misbehaves on request. Standard library only.

/test/hold      keep back every write of a leader label, even after its sender has given up
/test/release   send those on
/test/silence   the watches that are open now stay open and say nothing more
/test/log       every request so far, as JSON
"""

import http.client
import json
import os
import ssl
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
CONTEXT = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
log, silenced, flowing = [], set(), threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with suppress(OSError, http.client.HTTPException):
            self.obey() if self.path.startswith("/test/") else self.relay(body)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def obey(self):
        match self.path.removeprefix("/test/"):
            case "hold":
                flowing.clear()
            case "release":
                flowing.set()
            case "silence":
                silenced.update(entry["number"] for entry in log if entry["watch"])
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(log).encode())

    def relay(self, body):
        entry = {"number": time.monotonic_ns(), "method": self.command, "path": self.path, "status": None}
        entry["watch"] = "watch=true" in self.path
        entry["held"] = not flowing.is_set() and "/pods/" in self.path and b'"leader"' in body
        log.append(entry)
        if entry["held"]:
            flowing.wait()
        headers = {name: self.headers[name] for name in ("Accept", "Content-Type") if name in self.headers}
        headers["Authorization"] = f"Bearer {(ACCOUNT / 'token').read_text()}"
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
        upstream = http.client.HTTPSConnection(host, port, context=CONTEXT)
        upstream.request(self.command, self.path, body, headers)
        response = upstream.getresponse()
        entry["status"] = response.status
        self.send_response_only(response.status)
        self.send_header("Content-Type", response.getheader("Content-Type"))
        self.end_headers()
        while (chunk := response.read1()) and entry["number"] not in silenced:
            self.wfile.write(chunk)
        if entry["number"] in silenced:
            self.rfile.read(1)  # until the operator hangs up
        upstream.close()


flowing.set()
ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("", 8001), Handler).serve_forever()
