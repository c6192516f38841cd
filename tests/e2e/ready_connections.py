"""Answers each request with how long its connection was idle first, and how many connections have had no request.

A connection on which nothing comes gets a 408 after `IDLE_TIMEOUT` seconds. A call to `/impatient` sets that to 1.
With `CLOSES`, each connection is closed after one response.
"""

import http.server
import json
import os
import select
import time

state = {"idle_timeout": float(os.environ.get("IDLE_TIMEOUT", 3600)), "unused_connections": 0}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.0" if "CLOSES" in os.environ else "HTTP/1.1"

    def handle(self):
        accepted_at = time.monotonic()
        select.select([self.connection], [], [], state["idle_timeout"])
        self.idle_seconds = time.monotonic() - accepted_at
        if self.idle_seconds >= state["idle_timeout"]:
            self.wfile.write(b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n")
        elif self.rfile.peek(1):
            return super().handle()
        state["unused_connections"] += 1

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/impatient":
            state["idle_timeout"] = 1
        body = json.dumps({**state, "idle_seconds": self.idle_seconds}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
