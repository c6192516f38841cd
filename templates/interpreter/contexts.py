"""Contexts. Each has a language, a working folder, and a kernel that starts with the context's first code."""

import json
import os
import shlex
import threading
import time
import uuid
from dataclasses import dataclass
from http import HTTPStatus

from caller import Caller
from events import error_event, event_of
from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel
from kernel import Kernel, KernelDied

DEFAULT_CWD = "/home/user"
MAX_CONTEXTS = 256
ALIASES = {"js": "javascript", "ts": "typescript", "python3": "python"}
LOCK_POLL_SECONDS = 0.1
RESTART_NOTICE = "earlier code has ignored its interrupt, so the context was restarted, and has no variables\n"


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Run:
    code: str
    # The variables that the sandbox was created with. A kernel from the snapshot has not seen them.
    sandbox_env: dict[str, str]
    # The variables for this run alone.
    own_env: dict[str, str]


def code_to_set(language: str, name: str, value: str | None) -> str:
    """Returns a line of code that sets a variable, or removes it if `value` is None."""
    if language == "python":
        environ = "__import__('os').environ"
        return f"{environ}.pop({name!r}, None)" if value is None else f"{environ}[{name!r}] = {value!r}"
    if language in ("javascript", "typescript"):
        variable = f"process.env[{json.dumps(name)}]"
        return f"delete {variable};" if value is None else f"{variable} = {json.dumps(value)};"
    if language == "bash":
        if value is None:
            return f"unset {shlex.quote(name)}"
        # The kernel types each line into a terminal, where a tab or a line break would not stay what it is.
        escaped = "".join(f"\\x{byte:02x}" for byte in value.encode())
        return f"export {shlex.quote(name)}=$'{escaped}'"
    raise Refusal(HTTPStatus.BAD_REQUEST, f"a kernel for {language} cannot be given variables once it has started")


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        kernel_specs = KernelSpecManager()
        try:
            self.spec = kernel_specs.get_kernel_spec(language)
        except NoSuchKernel:
            known = ", ".join(sorted(kernel_specs.find_kernel_specs().keys() - ALIASES.keys()))
            raise Refusal(HTTPStatus.BAD_REQUEST, f"there is no kernel for {language!r}, only for {known}") from None
        if not os.path.isdir(cwd):
            raise Refusal(HTTPStatus.BAD_REQUEST, f"there is no folder {cwd}")
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self.kernel: Kernel | None = None
        # The variables that the kernel has on top of this server's own.
        self.env: dict[str, str] = {}
        # This is held while the kernel is in use.
        self.lock = threading.Lock()

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def warm_up(self, code: str) -> None:
        for message in self.running_kernel({}).execute(code, is_silent=True):
            if message["msg_type"] == "error":
                print(event_of(message), flush=True)

    def run(self, run: Run, caller: Caller) -> None:
        """Runs code once the context's earlier code has ended, and sends its events."""
        while not self.lock.acquire(timeout=LOCK_POLL_SECONDS):
            caller.flush()
            if caller.has_left():
                return
            # Killing the kernel loses its variables, so that is done only for code that would otherwise wait for ever.
            if (stuck := self.kernel) and stuck.ignores_interrupt():
                stuck.interrupted_at = None
                stuck.kill()
                caller.send({"type": "stderr", "text": RESTART_NOTICE, "timestamp": time.time_ns()})
        try:
            if self.kernel is None:
                caller.flush()
            kernel = self.running_kernel(run.sandbox_env)
            self.set_env(kernel, run.sandbox_env | run.own_env, caller)
            if not caller.has_left():
                for message in kernel.execute(run.code, is_silent=False, caller=caller):
                    if event := event_of(message):
                        caller.send(event)
            self.set_env(kernel, run.sandbox_env, caller)
            caller.finish()
            kernel.discard_replies()
        except KernelDied as death:
            self.close_kernel()
            caller.send(error_event("KernelDied", f"{death}; the next code starts with no variables"))
            caller.finish()
        except (Refusal, OSError) as error:
            caller.send(error_event("NotRun", str(error)))
            caller.finish()
        finally:
            self.lock.release()

    def running_kernel(self, env: dict[str, str]) -> Kernel:
        if self.kernel is None:
            self.kernel = Kernel(self.spec, self.cwd, dict(os.environ) | env)
            self.env = env
            self.kernel.await_ready()
        return self.kernel

    def set_env(self, kernel: Kernel, env: dict[str, str], caller: Caller) -> None:
        changed = [name for name in self.env | env if self.env.get(name) != env.get(name)]
        if changed:
            caller.flush()
            lines = [code_to_set(self.language, name, env.get(name, os.environ.get(name))) for name in changed]
            list(kernel.execute("\n".join(lines), is_silent=True))
            self.env = env

    def stop_kernel(self) -> None:
        """Ends the kernel, even in the middle of a run."""
        if kernel := self.kernel:
            kernel.kill()
        with self.lock:
            self.close_kernel()

    def close_kernel(self) -> None:
        if self.kernel:
            self.kernel.close()
        self.kernel = None


class Contexts:
    """All contexts. Each language has a default one, for the code that names none."""

    def __init__(self) -> None:
        self.by_id: dict[str, Context] = {}
        self.default_ids: dict[str, str] = {}
        self.lock = threading.RLock()

    def all(self) -> list[Context]:
        with self.lock:
            return list(self.by_id.values())

    def get(self, context_id: str) -> Context:
        if context := self.by_id.get(context_id):
            return context
        raise Refusal(HTTPStatus.NOT_FOUND, f"there is no context {context_id!r}")

    def create(self, language: str | None, cwd: str | None) -> Context:
        with self.lock:
            if len(self.by_id) >= MAX_CONTEXTS:
                raise Refusal(HTTPStatus.CONFLICT, f"a sandbox has up to {MAX_CONTEXTS} contexts; remove some")
            context = Context(usual_name(language), os.path.join(DEFAULT_CWD, cwd) if cwd else DEFAULT_CWD)
            self.by_id[context.id] = context
            return context

    def default(self, language: str | None) -> Context:
        name = usual_name(language)
        with self.lock:
            if self.default_ids.get(name) not in self.by_id:
                self.default_ids[name] = self.create(name, None).id
            return self.by_id[self.default_ids[name]]

    def choose(self, context_id: str | None, language: str | None) -> Context:
        if context_id and language:
            raise Refusal(HTTPStatus.BAD_REQUEST, "give a context or a language, and not both")
        return self.get(context_id) if context_id else self.default(language)

    def remove(self, context_id: str) -> None:
        with self.lock:
            context = self.get(context_id)
            del self.by_id[context_id]
        context.stop_kernel()


def usual_name(language: str | None) -> str:
    name = (language or "python").strip().lower()
    return ALIASES.get(name, name)
