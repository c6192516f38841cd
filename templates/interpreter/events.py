"""Turns what a Jupyter kernel publishes into the events that callers get."""

import re
import time
from typing import Any

Event = dict[str, Any]

# The field of a result for each media type. Any other type goes into `extra`.
RESULT_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
COLOR_CODE = re.compile(r"\x1b\[[0-9;]*m")
SURROGATE = re.compile("[\ud800-\udfff]")


def event_of(message: dict[str, Any]) -> Event | None:
    kind = message["msg_type"]
    content = message["content"]
    if kind == "stream":
        return {"type": content["name"], "text": SURROGATE.sub("\ufffd", content["text"]), "timestamp": time.time_ns()}
    if kind in ("execute_result", "display_data", "update_display_data"):
        return result_event(content["data"], is_main_result=kind == "execute_result")
    if kind == "error":
        # The kernel for bash gives no name, and the exit code as the value.
        name = content["ename"] or "ExitCode"
        return error_event(name, content["evalue"], COLOR_CODE.sub("", "\n".join(content["traceback"])))
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    return None


def error_event(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def result_event(forms: dict[str, Any], is_main_result: bool) -> Event:
    event: Event = {"type": "result", "is_main_result": is_main_result, "extra": {}}
    for media_type, value in forms.items():
        if media_type in RESULT_FIELDS:
            event[RESULT_FIELDS[media_type]] = value
        else:
            event["extra"][media_type] = value

    # Code that was written for E2B expects a string without the quotes of its `repr`.
    text = event.get("text", "")
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        event["text"] = text[1:-1]
    return event
