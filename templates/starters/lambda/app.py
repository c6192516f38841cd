"""A Lambda handler, as it would run behind a function URL."""

import json
from typing import Any


def handler(event: dict[str, Any], context: Any) -> dict[str, Any]:
    name = event.get("queryStringParameters", {}).get("name", "world")
    answer = {"message": f"Hello, {name}!", "path": event["rawPath"], "request": context.aws_request_id}
    return {"statusCode": 200, "headers": {"Content-Type": "application/json"}, "body": json.dumps(answer) + "\n"}
