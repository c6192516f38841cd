"""Sends a signed test event, and prints the id of its invocation.

export WEBHOOK_SECRET=$(openssl rand -hex 24)
echo $WEBHOOK_SECRET | hearth secret set webhook-secret
hearth invocation show --wait $(python3 send.py http://127.0.0.1:8080/hooks/NAME)
"""

import argparse
import base64
import hmac
import json
import os
import sys
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path


def sign(scheme: str, secret: str, delivery: str, body: bytes) -> dict[str, str]:
    now = str(int(time.time()))
    key = base64.b64decode(secret.removeprefix("whsec_") + "==") if scheme == "standard" else secret.encode()

    def over(preamble: str) -> bytes:
        return hmac.digest(key, preamble.encode() + body, "sha256")

    if scheme == "github":
        signature = f"sha256={over('').hex()}"
        return {"X-Hub-Signature-256": signature, "X-GitHub-Delivery": delivery, "X-GitHub-Event": "pull_request"}
    if scheme == "stripe":
        return {"Stripe-Signature": f"t={now},v1={over(f'{now}.').hex()}"}
    if scheme == "slack":
        return {"X-Slack-Signature": f"v0={over(f'v0:{now}:').hex()}", "X-Slack-Request-Timestamp": now}
    signature = base64.b64encode(over(f"{delivery}.{now}.")).decode()
    return {"webhook-id": delivery, "webhook-timestamp": now, "webhook-signature": f"v1,{signature}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("file", nargs="?", type=Path, help="the event; by default, a pull request is opened")
    parser.add_argument("--scheme", choices=["github", "stripe", "slack", "standard"], default="github")
    parser.add_argument("--id", default=str(uuid.uuid4()), help="the delivery's id; repeat it for a redelivery")
    options = parser.parse_args()
    secret = os.environ.get("WEBHOOK_SECRET") or sys.exit("set WEBHOOK_SECRET to the value of the webhook's secret")
    subject = {"repository": {"id": 1}, "pull_request": {"id": 1, "number": 7}}
    example = {"action": "opened", **subject, "id": options.id, "event_id": options.id}
    try:
        body = options.file.read_bytes() if options.file else json.dumps(example).encode()
        headers = {"Content-Type": "application/json", **sign(options.scheme, secret, options.id, body)}
        with urllib.request.urlopen(urllib.request.Request(options.url, body, headers), timeout=30) as reply:
            answer = json.load(reply)
    except urllib.error.HTTPError as error:
        sys.exit(f"{error.code}: {error.read().decode(errors='replace').strip()}")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot send the event: {error}")
    print(answer.get("id", json.dumps(answer)))


if __name__ == "__main__":
    main()
