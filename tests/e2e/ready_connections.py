"""Answers each request with the number of empty connections so far, and its own connection's idle time.

With `IDLE_TIMEOUT`, a connection on which nothing comes gets a 408. With `CLOSES`, each is closed after one response.
"""

import json
import os
import select
import socketserver
import time

IDLE_TIMEOUT = float(os.environ.get("IDLE_TIMEOUT", 3600))
counts = {"empty_connections": 0}


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        accepted_at = time.monotonic()
        select.select([self.connection], [], [], IDLE_TIMEOUT)
        idle_seconds = time.monotonic() - accepted_at
        if idle_seconds >= IDLE_TIMEOUT:
            self.wfile.write(b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n")
        elif not self.rfile.peek(1):
            counts["empty_connections"] += 1
        else:
            self.serve_requests(idle_seconds)

    def serve_requests(self, idle_seconds):
        for line in self.rfile:
            if line == b"\r\n":
                body = json.dumps({**counts, "idle_seconds": idle_seconds}).encode()
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
                if "CLOSES" in os.environ:
                    return
                idle_seconds = 0


socketserver.ThreadingTCPServer.daemon_threads = True
socketserver.ThreadingTCPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
