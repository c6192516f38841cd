"""A handler that evaluates the expression in the header `X-Eval`."""

import itertools
import os
import time

from snapshot_restore_py import register_after_restore, register_before_snapshot

story, counter = ["loaded"], itertools.count()
register_before_snapshot(story.append, "before")
register_after_restore(lambda: story.append(os.urandom(8).hex()))


def handler(event, context):
    names = {"event": event, "context": context, "story": story, "counter": counter, "os": os, "time": time}
    return eval(event["headers"]["x-eval"], names)
