"""The code interpreter's HTTP server, which runs inside a sandbox. The host has checked each caller's token.

A sandbox keeps this server for as long as it lives, so later hosts must go on speaking these routes.
"""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from caller import Caller
from contexts import Contexts, Refusal, Run

PORT = 49999
MAX_REQUESTS = 1024
# What the first Python kernel loads before the snapshot, without leaving a name behind.
WARM_UP = """
def _warm_up():
    import io, pandas, matplotlib.pyplot as pyplot, e2b_charts
    pandas.DataFrame({"a": [1]}).plot().figure.savefig(io.BytesIO())
    get_ipython().display_formatter.format(1)
    pyplot.close("all")
_warm_up()
del _warm_up
"""

contexts = Contexts()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # Writes are buffered, so that a response's head and its body go out together.
    wbufsize = 1 << 16

    def handle_any(self) -> None:
        self.close_connection = True
        try:
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            self.route(f"{self.command} {self.path}", body)
        except Refusal as refusal:
            self.answer(refusal.status, str(refusal).encode(), "text/plain")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            self.answer(HTTPStatus.BAD_REQUEST, f"the request's JSON is wrong: {error!r}".encode(), "text/plain")

    do_GET = do_POST = do_DELETE = handle_any

    def route(self, line: str, body: dict[str, Any]) -> None:
        if line == "POST /execute":
            run = Run(body["code"], body.get("sandbox_env") or {}, body.get("env_vars") or {})
            contexts.choose(body.get("context_id"), body.get("language")).run(run, Caller(self.connection))
        elif line == "GET /health":
            self.answer_json("OK")
        elif line == "GET /contexts":
            self.answer_json([context.describe() for context in contexts.all()])
        elif line == "POST /contexts":
            self.answer_json(contexts.create(body.get("language"), body.get("cwd")).describe())
        elif match := re.fullmatch(r"POST /contexts/([^/]+)/restart", line):
            contexts.get(match[1]).stop_kernel()
            self.answer_json(None)
        elif match := re.fullmatch(r"DELETE /contexts/([^/]+)", line):
            contexts.remove(match[1])
            self.answer_json(None)
        else:
            raise Refusal(HTTPStatus.NOT_FOUND, f"the code interpreter has no route {line}")

    def answer_json(self, value: object) -> None:
        self.answer(HTTPStatus.OK, json.dumps(value).encode(), "application/json")

    def answer(self, status: HTTPStatus, body: bytes, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    # Starting a thread for each request would take a tenth of a quick run's time.
    threads = ThreadPoolExecutor(MAX_REQUESTS)

    def process_request(self, request: socket.socket | tuple[bytes, socket.socket], client_address: Any) -> None:
        self.threads.submit(self.process_request_thread, request, client_address)


if __name__ == "__main__":
    contexts.default("python").warm_up(WARM_UP)
    contexts.default("javascript")
    with Server(("127.0.0.1", PORT), Handler) as server:
        # Unlike `serve_forever`, this does not wake an idle sandbox twice a second.
        while True:
            server.handle_request()
