"""An HTTP/2 client that ignores its server's limits: http2.py URL CHECK NUMBER

CHECK names one of the functions at the end of this file.
"""

import collections
import os
import socket
import ssl
import sys
from urllib.parse import urlsplit

HEADERS, RESET, SETTINGS, PING, CONTINUATION = 1, 3, 4, 6, 9
ACK, END_STREAM, END_HEADERS = 1, 1, 4
REFUSED_STREAM = b"\0\0\0\7"
# How HPACK encodes the statuses that the tests expect: by its static table, or in its Huffman code.
STATUSES = {b"\x88": "200", b"\x69\x90\xff": "431", b"\x6c\x02": "502"}
url = urlsplit(sys.argv[1])
check = sys.argv[2]
number = int(sys.argv[3])


def text(value):
    """Encodes a string for HPACK. A length from 127 up continues in groups of seven bits."""
    if len(value) < 127:
        return bytes([len(value)]) + value.encode()
    length = [127]
    rest = len(value) - 127
    while rest >= 128:
        length.append(rest % 128 + 128)
        rest //= 128
    return bytes([*length, rest]) + value.encode()


class Connection:
    def __init__(self):
        self.socket = socket.create_connection((url.hostname, url.port))
        self.socket.settimeout(int(os.environ.get("TEST_TIMEOUT_SECONDS", 90)))
        if url.scheme == "https":
            context = ssl.create_default_context()
            context.set_alpn_protocols(["h2"])
            self.socket = context.wrap_socket(self.socket, server_hostname=url.hostname)
        self.source = self.socket.makefile("rb")
        self.stream = -1
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send(SETTINGS, 0, 0, b"")
        next(self.frames(SETTINGS))
        self.send(SETTINGS, ACK, 0, b"")

    def send(self, kind, flags, stream, payload):
        self.socket.sendall(len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload)

    def frames(self, *kinds):
        """Yields the kind, the stream and the payload of each frame of these kinds."""
        while head := self.source.read(9):
            payload = self.source.read(int.from_bytes(head[:3]))
            if head[3] in kinds:
                yield head[3], int.from_bytes(head[5:]), payload

    def ask(self, method="GET", size=0):
        """Sends a head, padded to `size` bytes as HTTP/2 counts them. The body of a POST is never sent."""
        fields = {":method": method, ":scheme": url.scheme, ":authority": url.netloc, ":path": url.path, "x": ""}
        fields["x"] = "a" * (size - sum(len(name + value) + 32 for name, value in fields.items()))
        block = b"".join(b"\0" + text(name) + text(value) for name, value in fields.items())
        self.stream += 2
        kind, flags = HEADERS, END_STREAM * (method == "GET")
        while block:
            piece, block = block[:16384], block[16384:]
            self.send(kind, flags + END_HEADERS * (not block), self.stream, piece)
            kind, flags = CONTINUATION, 0

    def status(self):
        block = next(self.frames(HEADERS))[2]
        return next((status for code, status in STATUSES.items() if code in block[:5]), repr(block))


def head():
    """Prints the status of a request whose head has NUMBER bytes."""
    connection = Connection()
    connection.ask(size=number)
    print(connection.status())


def streams():
    """Opens NUMBER streams on one connection, and prints the position of each that is refused."""
    connection = Connection()
    for _ in range(number):
        connection.ask("POST")
    connection.send(PING, 0, 0, bytes(8))
    for kind, stream, payload in connection.frames(RESET, PING):
        if kind == PING:
            return
        if payload == REFUSED_STREAM:
            print(stream // 2 + 1)


def crowd():
    """Makes NUMBER requests whose responses do not end, and prints how often each status came."""
    connections = [Connection() for _ in range(0, number, 100)]
    seen = collections.Counter()
    for at in range(number):
        connections[at // 100].ask()
        seen[connections[at // 100].status()] += 1
    print(dict(seen))


def pings():
    """Answers NUMBER pings, and prints how many had come when the connection was closed."""
    connection = Connection()
    count = 0
    connection.ask()
    for count, (_, _, payload) in enumerate(connection.frames(PING), 1):
        if count <= number:
            connection.send(PING, ACK, 0, payload)
    print(count)


globals()[check]()
