"""Handles GitHub's events. Hearth has checked the signature, and tries again after a crash, a timeout or a 5xx.

`python3 send.py --help` says how to send a signed test event.
"""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# A session has a sandbox of its own, so this holds the story of one pull request: an action for each invocation.
# An event may come twice, and then has the same id.
story: dict[str, str] = {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.answer(200, {"usage": "send events to /hooks/NAME; see send.py", "story": list(story.values())})

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.partition("?")[0] != "/event":
            return self.answer(404, {"error": "events go to /event"})
        try:
            event = json.loads(body)
        except ValueError:
            event = None
        if not isinstance(event, dict):
            # Hearth does not try again after a 4xx.
            return self.answer(400, {"error": "the event is not a JSON object; choose application/json at the sender"})
        action = str(event.get("action") or event.get("type") or self.headers.get("X-GitHub-Event"))
        print(f"{self.headers['Hearth-Invocation']}, attempt {self.headers['Hearth-Attempt']}: {action}")
        if "Hearth-Session" in self.headers:
            story[self.headers["Hearth-Invocation"]] = action
        self.answer(200, {"action": action, "story": list(story.values())})

    def answer(self, status: int, value: dict[str, object]) -> None:
        body = json.dumps(value).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("PORT", "8080"))), Handler).serve_forever()
