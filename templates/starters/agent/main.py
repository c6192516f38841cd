"""A chat agent. Each session has a sandbox of its own, so a plain list is all the storage that it needs.

hearth secret set model-key --host api.anthropic.com
hearth invoke agent --session ann -d 'My name is Ann.'
hearth invoke agent --session ann -d 'What is my name?'
"""

import json
import os
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MAX_MESSAGES = 200
conversation: list[dict[str, str]] = []
turn = threading.Lock()


def ask_model(messages: list[dict[str, str]]) -> str:
    body = json.dumps({"model": os.environ["MODEL"], "max_tokens": 1024, "messages": messages}).encode()
    headers = {
        "x-api-key": os.environ["ANTHROPIC_API_KEY"],
        "anthropic-version": "2023-06-01",
        "content-type": "application/json",
    }
    with urllib.request.urlopen(urllib.request.Request(os.environ["MODEL_URL"], body, headers), timeout=100) as reply:
        return "".join(block["text"] for block in json.load(reply)["content"] if block["type"] == "text")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.answer(200, {"usage": "POST a message, with the header Hearth-Session", "conversation": conversation})

    def do_POST(self) -> None:
        text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(errors="replace")
        # A sandbox outside a session serves many callers, who must not share a conversation.
        if "Hearth-Session" not in self.headers or not text.strip():
            return self.answer(400, {"error": "send a message as the body, with the header Hearth-Session"})
        message = {"role": "user", "content": text}
        with turn:
            try:
                reply = ask_model([*conversation, message])
            except urllib.error.HTTPError as error:
                return self.answer(502, {"error": error.read().decode(errors="replace")})
            except OSError as error:
                return self.answer(502, {"error": str(error)})
            conversation.extend([message, {"role": "assistant", "content": reply}])
            del conversation[:-MAX_MESSAGES]
        self.answer(200, {"reply": reply})

    def answer(self, status: int, value: dict[str, object]) -> None:
        body = json.dumps(value, ensure_ascii=False).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("PORT", "8080"))), Handler).serve_forever()
