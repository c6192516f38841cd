"""The function that most tests deploy. `probe.rs` has the helpers that call it.

- A request with an `X-Script` header runs that Python, which reads the body and writes the raw response itself.
- `/eval` evaluates its body as Python, in this process, and answers with the value as JSON.
- `/mirror` answers with the request's body.
- Any other request is answered with a description of itself, as JSON.

Scripts and expressions can use every global name of this file.
"""

import itertools
import json
import os
import random  # noqa: F401 (for expressions)
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BIRTH = str(time.time_ns())  # Two sandboxes have the same value only if they are copies of one process.
calls = []  # The method and the target of each request so far.
counter = itertools.count()  # `next(counter)` shows whether a sandbox has kept its memory.
gate = threading.Semaphore(0)  # One request can wait on this until another releases it.


def sh(line):
    """Runs a shell line, and returns its stdout and stderr together."""
    return subprocess.run(line, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def inside(line, headers=None, body=""):
    """Sends a request such as "GET /fn/app" to hearth.internal, and describes the response. A JSON body is parsed."""
    import http.client

    connection = http.client.HTTPConnection("127.0.0.1", 1023)
    method, target = line.split(" ")
    connection.request(method, "http://hearth.internal" + target, body or None, headers or {})
    response = connection.getresponse()
    answer = {"status": response.status, "body": json.loads(response.read() or "null")}
    connection.close()
    return {**answer, "headers": {name.lower(): value for name, value in response.getheaders()}}


class Probe(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = float(os.environ.get("IDLE_SECONDS", 0)) or None

    def serve(self):
        arrived = time.time()
        calls.append(f"{self.command} {self.path}")
        if script := self.headers["X-Script"]:
            return exec(script, {**globals(), "self": self, "read": self.rfile.read, "write": self.wfile.write})
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/eval":
            return self.answer(eval(body, {**globals(), "arrived": arrived}))
        if self.path == "/mirror":
            self.send_response(200)
            for name in ("Content-Length", "Content-Type", "Content-Encoding"):
                self.send_header(name, self.headers.get(name, ""))
            self.end_headers()
            return self.wfile.write(body)
        headers = {name.lower(): self.headers.get_all(name) for name in self.headers}
        self.answer({"method": self.command, "target": self.path, "headers": headers, "body": body.decode("latin-1")})

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_OPTIONS = serve

    def answer(self, value):
        body = json.dumps(value).encode()
        head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body)
        self.wfile.write(head if self.command == "HEAD" else head + body)

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Probe)
print("the probe is up", file=sys.stderr)
server.serve_forever()
