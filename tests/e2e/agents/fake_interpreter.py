"""Stands in for the code interpreter's server, in tests of the host's side. The code is a Python expression that
gives the events to send. A hang-up leaves a file behind."""

import json
import pathlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'[{"id": "one", "language": "python", "cwd": "/"}]')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()
        if body["code"] == "hang":
            self.rfile.read(1)
            pathlib.Path("/tmp/interrupted").touch()
            return
        for event in eval(body["code"], {"body": body}):
            self.wfile.write(json.dumps(event).encode() + b"\n")


ThreadingHTTPServer(("127.0.0.1", 49999), Handler).serve_forever()
