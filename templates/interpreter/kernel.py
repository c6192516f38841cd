"""One Jupyter kernel's process, and the sockets to it."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import zmq
from caller import MAX_DELAY_SECONDS, Caller
from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.session import Session

Message = dict[str, Any]

START_TIMEOUT_SECONDS = 120
# How long interrupted code may take to end, as in a long call of a C library.
INTERRUPT_GRACE_SECONDS = 20
# How often a silent kernel is checked for its death.
POLL_MILLIS = 100


class KernelDied(Exception):
    """The kernel's process has ended, with all that the context had in memory."""


class Kernel:
    def __init__(self, spec: KernelSpec, cwd: str, env: dict[str, str]) -> None:
        # The sockets are files, so that no port leads to the kernel. They are in memory, so that they are not saved.
        self.folder = tempfile.mkdtemp(prefix="kernel-", dir="/dev/shm")
        self.session = Session()
        # This is set from an interrupt until the code has ended.
        self.interrupted_at: float | None = None
        connection_file, ports = write_connection_file(
            f"{self.folder}/connection.json", ip=f"{self.folder}/socket", transport="ipc", key=self.session.key
        )
        argv = [word.format(connection_file=connection_file, resource_dir=spec.resource_dir) for word in spec.argv]
        # A kernel exits once its parent has, which it tells from this variable or from the end of its stdin.
        env = env | spec.env | {"JPY_PARENT_PID": str(os.getpid())}
        # Code runs as root and commands as `user`. The group and the umask let commands change the code's files.
        self.process = subprocess.Popen(
            argv, cwd=cwd, env=env, stdin=subprocess.PIPE, process_group=0, group="user", umask=0o002
        )

        self.shell = self.connect(zmq.DEALER, ports["shell_port"])
        self.output = self.connect(zmq.SUB, ports["iopub_port"])
        self.output.subscribe(b"")

    def connect(self, kind: int, port: int) -> "zmq.Socket[bytes]":
        channel = zmq.Context.instance().socket(kind)
        channel.linger = 0
        # With a bound, ZeroMQ would drop output while the caller is slow. The sandbox's memory is the bound instead.
        channel.rcvhwm = 0
        channel.connect(f"ipc://{self.folder}/socket-{port}")
        return channel

    def await_ready(self) -> None:
        """Waits until the kernel's output arrives. Whatever it publishes before that is lost."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self.output.poll(POLL_MILLIS):
            self.check_alive()
            if time.monotonic() > deadline:
                raise KernelDied(f"the kernel has not started within {START_TIMEOUT_SECONDS} s")
            self.session.send(self.shell, "kernel_info_request")

    def execute(self, code: str, is_silent: bool, caller: Caller | None = None) -> Iterator[Message]:
        """Runs code, and yields what the kernel publishes about it. The code is interrupted if `caller` hangs up."""
        content = {
            "code": code,
            "silent": is_silent,
            "store_history": not is_silent,
            "user_expressions": {},
            "allow_stdin": False,
            "stop_on_error": False,
        }
        request = self.session.msg("execute_request", content)
        self.session.send(self.shell, request)

        poller = zmq.Poller()
        poller.register(self.output, zmq.POLLIN)
        while True:
            ready = dict(poller.poll(int(MAX_DELAY_SECONDS * 1000) if caller and caller.unsent else POLL_MILLIS))
            if caller:
                caller.flush_if_due()
            if caller and caller.connection.fileno() in ready:
                poller.unregister(caller.connection.fileno())
                self.send_signal(signal.SIGINT)
                self.interrupted_at = time.monotonic()
            if self.output not in ready:
                self.check_alive()
                continue

            message = self.receive()
            if message["parent_header"].get("msg_id") != request["msg_id"]:
                continue
            if message["content"].get("execution_state") == "idle":
                self.interrupted_at = None
                return
            # A kernel ignores an interrupt until it has begun on the code.
            if caller and message["msg_type"] == "execute_input":
                poller.register(caller.connection.fileno(), zmq.POLLIN)
            yield message

    def ignores_interrupt(self) -> bool:
        since = self.interrupted_at
        return since is not None and time.monotonic() - since > INTERRUPT_GRACE_SECONDS

    def receive(self) -> Message:
        """Reads a published message. The session's own method is slow, as it searches each message for dates."""
        _, parts = self.session.feed_identities(self.output.recv_multipart())
        _signature, header, parent_header, _metadata, content = (part.decode(errors="replace") for part in parts[:5])
        return {
            "msg_type": json.loads(header)["msg_type"],
            "parent_header": json.loads(parent_header),
            "content": json.loads(content),
        }

    def discard_replies(self) -> None:
        """The replies to requests say nothing that the kernel has not published too."""
        while self.shell.poll(0):
            self.shell.recv_multipart()

    def check_alive(self) -> None:
        status = self.process.poll()
        if status == -signal.SIGKILL:
            raise KernelDied("the kernel was killed, by a restart of its context or for lack of memory")
        if status is not None:
            raise KernelDied(f"the kernel has exited with status {status}")

    def send_signal(self, number: signal.Signals) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.process.wait()

    def close(self) -> None:
        self.kill()
        self.shell.close()
        self.output.close()
        shutil.rmtree(self.folder, ignore_errors=True)
