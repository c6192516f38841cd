"""Keeps a pre-fork server's master from taking a paused sandbox for a worker that hangs.

The clock goes on while a sandbox is paused or suspended. A worker that really hangs is still found.
"""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# gunicorn's master looks at each worker at least once a second, so a longer gap means that it was paused too.
_LONGEST_GAP_SECONDS = 1.5


def patch_gunicorn(module: Any) -> None:
    heartbeat = module.WorkerTmp
    plain_init = heartbeat.__init__
    plain_last_update = heartbeat.last_update

    def init(self: Any, *arguments: Any, **keywords: Any) -> None:
        plain_init(self, *arguments, **keywords)
        self.hearth_checked_at = _clocks()

    def last_update(self: Any) -> Any:
        before = self.hearth_checked_at
        self.hearth_checked_at = now = _clocks()
        if now[0] - before[0] > _LONGEST_GAP_SECONDS or now[1] - before[1] > _LONGEST_GAP_SECONDS:
            self.notify()
        return plain_last_update(self)

    heartbeat.__init__ = init
    heartbeat.last_update = last_update


def _clocks() -> tuple[float, float]:
    """Reads both clocks. Versions of gunicorn use different ones, and in a microVM only the wall clock jumps."""
    return time.monotonic(), time.time()


def patch_uvicorn(module: Any) -> None:
    """Makes the master retry a failed ping, because a pause between a ping and its answer looks like a timeout."""
    worker: Any = getattr(module, "Process", None)
    if not hasattr(worker, "ping"):
        return
    plain_ping = worker.ping

    def ping(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return plain_ping(self, *arguments, **keywords) or plain_ping(self, *arguments, **keywords)

    worker.ping = ping
