"""A bot that comments on a pull request when nothing has happened there for a while.

Each pull request has a sandbox of its own, and so its own database. Hearth has checked each event's signature, and
tries again if this program fails.
"""

import json
import os
import sqlite3
import urllib.request
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

REMIND_AFTER = os.environ["REMIND_AFTER"]
MARK = "<!-- reminder -->"  # This is hidden on GitHub. It keeps the bot from counting its own comments.
SCHEMA = "CREATE TABLE IF NOT EXISTS events (id TEXT UNIQUE, summary TEXT, comments_url TEXT, reminded INT DEFAULT 0)"


def post(url: str, value: object, headers: dict[str, str]) -> None:
    request = urllib.request.Request(url, json.dumps(value).encode(), {"Content-Type": "application/json", **headers})
    urllib.request.urlopen(request, timeout=20).close()


def on_event(db: sqlite3.Connection, event: dict[str, Any], kind: str, event_id: str, session: str) -> None:
    issue = event.get("issue", {})
    pull = event.get("pull_request") or (issue if "pull_request" in issue else None)
    if not pull or MARK in event.get("comment", {}).get("body", ""):
        return
    # An event that is tried again has the same id, so it is stored once and sets one alarm.
    summary = f"{kind} {event['action']} by {event['sender']['login']}"
    db.execute("INSERT OR IGNORE INTO events VALUES (?, ?, ?, 0)", (event_id, summary, pull["comments_url"]))
    if pull["state"] == "open":
        alarm = {"Prefer": "respond-async", "Hearth-Delay": REMIND_AFTER, "Hearth-Session": session}
        url = f"http://hearth.internal/fn/{os.environ['HEARTH_FUNCTION']}/alarm"
        post(url, event_id, {**alarm, "Idempotency-Key": event_id})


def on_alarm(db: sqlite3.Connection, event_id: str) -> None:
    # If there is a later event, that has set an alarm of its own, or has closed the pull request.
    latest = "SELECT * FROM events WHERE id = ? AND NOT reminded AND rowid = (SELECT max(rowid) FROM events)"
    if event := db.execute(latest, (event_id,)).fetchone():
        _, summary, comments_url, _ = event
        post(comments_url, {"body": f"{MARK}Nothing has happened here for {REMIND_AFTER}, since: {summary}."}, {})
        db.execute("UPDATE events SET reminded = 1 WHERE id = ?", (event_id,))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        # An event without a session, such as GitHub's ping, belongs to no pull request.
        if session := self.headers["Hearth-Session"]:
            with closing(sqlite3.connect("bot.db")) as db, db:
                db.execute(SCHEMA)
                if self.path == "/alarm":
                    on_alarm(db, body)
                else:
                    on_event(db, body, self.headers["X-GitHub-Event"], self.headers["Hearth-Invocation"], session)
        self.send_response(204)
        self.end_headers()


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(os.environ.get("PORT", "8080"))), Handler).serve_forever()
