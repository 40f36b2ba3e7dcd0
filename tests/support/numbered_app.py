"""usage: numbered_app.py PORT

A server with HTTP hooks whose data is one position. A follower copies it from its leader once, over the network.
A GET answers with the member's name, its role and its position. A POST needs the header "Authorization: sesame".
"""

import json
import os
import sys
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT = int(sys.argv[1])
state = {"role": "nobody", "position": "empty"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, f"{os.environ['HOSTNAME']} {state['role']} {state['position']}")

    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != "sesame":
            return self.answer(403, "who is this?")
        if self.path == "/promote":
            state.update(role="primary", position=f"{call['token']} 0")
        elif self.path == "/follow":
            with urllib.request.urlopen(f"http://{call['leaderAddress']}:{PORT}/", timeout=20) as leaders:
                name, _, position = leaders.read().decode().split(" ", 2)
            state.update(role=f"replica-of-{name}", position=position)
        elif self.path == "/demote":
            state["role"] = "nobody"
        return self.answer(200, state["position"])

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


ThreadingHTTPServer(("", PORT), Handler).serve_forever()
