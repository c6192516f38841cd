"""Answers with a value from each of Python's generators. It serves from a forked worker."""

import json
import os
import random
import sqlite3
import ssl
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

BIRTH = str(time.time_ns())
OWN = random.Random()
# This starts OpenSSL's generator, as it does in any program that has an HTTPS client.
ssl.create_default_context()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        drawn = [random.random(), OWN.random(), ssl.RAND_bytes(16).hex()]
        drawn += sqlite3.connect(":memory:").execute("SELECT hex(randomblob(16))").fetchone()
        answer = {"birth": BIRTH, "drawn": drawn, "path": os.environ.get("PYTHONPATH"), "mark": hasattr(sys, "mark")}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


server = HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler)
if os.fork() == 0:
    ssl.create_default_context()
    server.serve_forever()
os.wait()
