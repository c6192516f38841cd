"""A handler that evaluates the expression in its event's field `eval`, and returns any other event."""

import os
import time


def handler(event, context):
    if isinstance(event, dict) and "eval" in event:
        return eval(event["eval"], {"context": context, "os": os, "time": time})
    return event
