"""Waits in each blocking call of the C library, and notes in the file `seen` whatever ends a wait or signals it."""

import ctypes
import errno
import fcntl
import os
import select
import signal
import socket
import struct
import threading
import time

libc = ctypes.CDLL(None, use_errno=True)
buffer = ctypes.create_string_buffer(1 << 12)
kept = []


def note(text):
    with open("seen", "a") as seen:
        print(text, file=seen)


def keep(item):
    """Keeps a file or a socket open for ever, and returns its descriptor."""
    kept.append(item)
    return item.fileno()


def tcp_end():
    listener = socket.create_server(("127.0.0.1", 0))
    keep(socket.create_connection(listener.getsockname()))
    return keep(listener.accept()[0])


def unix_end(*, is_full=False):
    ours, theirs = socket.socketpair()
    keep(theirs)
    while is_full and libc.send(ours.fileno(), buffer, len(buffer), socket.MSG_DONTWAIT) > 0:
        pass
    return keep(ours)


def unix_listener():
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0waits")
    listener.listen()
    return keep(listener)


def locked_file():
    fcntl.flock(keep(open("lock", "w")), fcntl.LOCK_EX)
    return keep(open("lock"))


def wait(name, *arguments):
    """Calls a function of the C library that should block for ever, and notes it if the function returns."""
    # A wait that has only timed out is begun again.
    while (result := getattr(libc, name)(*arguments)) == 0:
        pass
    note(f"{name} gave {result}: {errno.errorcode.get(ctypes.get_errno())}")


CALLS = [
    ("accept", keep(socket.create_server(("127.0.0.1", 0))), None, None),
    ("accept4", unix_listener(), None, None, 0),
    ("recv", tcp_end(), buffer, 1, 0),
    ("recv", unix_end(), buffer, 1, 0),
    ("read", tcp_end(), buffer, 1),
    ("read", os.pipe()[0], buffer, 1),
    ("send", unix_end(is_full=True), buffer, len(buffer), 0),
    ("epoll_wait", keep(select.epoll()), buffer, 1, -1),
    ("epoll_wait", keep(select.epoll()), buffer, 1, 1000),
    ("poll", None, 0, -1),
    ("select", 0, None, None, None, None),
    ("sleep", 1000),
    ("pause",),
    ("flock", locked_file(), fcntl.LOCK_EX),
    ("sigwaitinfo", struct.pack("16Q", 1 << (signal.SIGUSR1 - 1), *[0] * 15), None),
    ("semop", libc.semget(0, 1, 0o1600), struct.pack("Hhh", 0, -1, 0), 1),
    ("msgrcv", libc.msgget(0, 0o1600), buffer, 8, 0, 0),
]

# A child that was stopped and continued would send this process SIGCHLD.
if os.fork() == 0:
    time.sleep(1000)
for number in (signal.SIGCHLD, signal.SIGCONT):
    signal.signal(number, lambda number, _: note(signal.Signals(number).name))
for call in CALLS:
    threading.Thread(target=wait, args=call).start()
time.sleep(0.5)
note("waiting")
while True:
    time.sleep(0.05)
