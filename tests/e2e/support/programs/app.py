"""A plain HTTP server that knows nothing of Tenure. It answers with its pod's name and logs what it served.

It listens on 8080 and 8081, takes a PROXY header if one comes, and runs on the standard library alone.
  /healthz            is not logged
  /slow/SECONDS       answers late
  /exit               ends the process at once
  /hang, /resume      stop and restart answering, while the kernel goes on accepting
  /local/PORT/PATH    answers with what a port on the pod's loopback says
With IGNORE_SIGTERM set, it outlives SIGTERM.
"""

import _thread
import json
import os
import signal
import socket
import struct
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SO_TIMESTAMPNS = 35
POD = os.environ["POD"]
LOG = os.open(os.environ.get("LOG", os.devnull), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
awake = threading.Event()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1
    client = None

    def handle_one_request(self):
        try:
            # The kernel's time of arrival, which stays true however late this thread is run.
            start, stamps, _, _ = self.connection.recvmsg(6, 64, socket.MSG_PEEK)
            seconds, nanos = struct.unpack("qq", stamps[0][2]) if stamps else divmod(time.time_ns(), 10**9)
            self.arrived = seconds + nanos / 1e9
            if start == b"PROXY ":
                self.client = self.rfile.readline().split()[2].decode()
            elif start == b"\r\n\r\n\0\r":
                self.client = socket.inet_ntoa(self.rfile.read(int.from_bytes(self.rfile.read(16)[14:]))[:4])
            super().handle_one_request()
        except ConnectionError:
            self.close_connection = True

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/exit":
            os._exit(1)
        if self.path == "/resume":
            awake.set()
        awake.wait()
        if self.path != "/healthz":
            self.log()
        if self.path.startswith("/slow/"):
            time.sleep(float(self.path.removeprefix("/slow/")))
        if self.path == "/hang":
            awake.clear()
        body = POD.encode()
        if self.path.startswith("/local/"):
            port, _, path = self.path.removeprefix("/local/").partition("/")
            local = HTTPConnection("127.0.0.1", int(port), timeout=5)
            local.request("GET", f"/{path}")
            body = local.getresponse().read()
        self.send_response_only(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log(self):
        address, port = self.connection.getsockname()
        entry = {
            "time": self.arrived,
            "pod": POD,
            "group": os.environ["GROUP"],
            "port": port,
            "method": self.command,
            "path": self.path,
            "headers": dict(self.headers),
            "client": self.client or self.client_address[0],
            # The agent dials from the pod's own address.
            "via_agent": self.client_address[0] == address,
        }
        os.write(LOG, json.dumps(entry).encode() + b"\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def process_request(self, *arguments):
        # Thread.start() waits for the new thread to run, which limits the rate of accepting on a busy machine.
        _thread.start_new_thread(self.process_request_thread, arguments)

    def server_bind(self):
        # Not HTTPServer's own, which waits for a reverse lookup.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.socket.bind(self.server_address)


awake.set()
signal.signal(signal.SIGTERM, signal.SIG_IGN if os.environ.get("IGNORE_SIGTERM") else lambda *_: os._exit(0))
threading.Thread(target=Server(("", 8081), Handler).serve_forever, args=(60,), daemon=True).start()
Server(("", 8080), Handler).serve_forever(60)
