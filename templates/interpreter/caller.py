"""The caller of `POST /execute`, which gets a run's events."""

import json
import select
import socket
import time

from events import Event

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/x-ndjson\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
# Each write wakes several threads on its way out of the sandbox. Events wait this long for each other, so that quick
# code is answered in one write.
MAX_DELAY_SECONDS = 0.02


class Caller:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.unsent = bytearray(HEAD)
        self.send_by = time.monotonic() + MAX_DELAY_SECONDS

    def has_left(self) -> bool:
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        return bool(poller.poll(0))

    def send(self, event: Event) -> None:
        if not self.unsent:
            self.send_by = time.monotonic() + MAX_DELAY_SECONDS
        line = json.dumps(event).encode() + b"\n"
        self.unsent += b"%x\r\n%s\r\n" % (len(line), line)

    def flush_if_due(self) -> None:
        if time.monotonic() >= self.send_by:
            self.flush()

    def flush(self) -> None:
        try:
            if self.unsent:
                self.connection.sendall(self.unsent)
        except OSError:
            # The caller has left, which the run sees for itself.
            pass
        self.unsent.clear()

    def finish(self) -> None:
        self.unsent += LAST_CHUNK
        self.flush()
