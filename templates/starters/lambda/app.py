"""A Lambda handler, as it would run behind a function URL."""

import json
import random
from typing import Any

from snapshot_restore_py import register_after_restore  # type: ignore[import-not-found]

# What is at the top runs once, at the deploy. Every sandbox is a copy, so each needs a seed of its own.
register_after_restore(random.seed)


def handler(event: dict[str, Any], context: Any) -> dict[str, Any]:
    name = event.get("queryStringParameters", {}).get("name", "world")
    answer = {"message": f"Hello, {name}!", "path": event["rawPath"], "request": context.aws_request_id}
    return {"statusCode": 200, "headers": {"Content-Type": "application/json"}, "body": json.dumps(answer) + "\n"}
