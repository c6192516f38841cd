"""Monitors a program that starts for a base snapshot, and reports the first random draw that every copy would share.

Whether a value is kept cannot be seen, so each draw counts unless it is known to be harmless.
"""

from __future__ import annotations

import os
import sys
from _functools import partial  # type: ignore[import-not-found]

from . import FINDINGS_FILE, imports, is_monitored, reseeders

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType, FrameType
    from typing import Any

# These modules draw only for their callers, so the report names the caller.
_PASS_DRAWS_ON = (
    "_hearth",
    "random",
    "secrets",
    "uuid",
    "importlib",
    "_frozen_importlib",
    "_frozen_importlib_external",
)
# These modules, and those beneath them, draw nothing that must differ between sandboxes.
_HARMLESS = (
    # These draw the names of temporary files, and keys between one sandbox's own processes.
    "tempfile",
    "multiprocessing",
    # These servers and installers draw such names too, and the lengths of delays.
    "gunicorn",
    "hypercorn",
    "tornado.process",
    "uvicorn",
    "pip",
    "pipenv",
    "poetry",
    # FastAPI imports this module, which draws the keys of a private dictionary.
    "opentelemetry.context",
)
# While it is imported, this draws the examples of its docstrings.
_HARMLESS_AT_IMPORT = ("scipy.stats",)

_ASYMMETRIC = "cryptography.hazmat.primitives.asymmetric"
# The functions that draw, apart from those of `random` and NumPy, which have their own patches.
_DRAWING_FUNCTIONS = {
    "os": ["urandom", "getrandom"],
    "_ssl": ["RAND_bytes"],
    f"{_ASYMMETRIC}.dsa": ["generate_private_key"],
    f"{_ASYMMETRIC}.ec": ["generate_private_key"],
    f"{_ASYMMETRIC}.rsa": ["generate_private_key"],
    f"{_ASYMMETRIC}.ed25519": ["Ed25519PrivateKey.generate"],
    f"{_ASYMMETRIC}.x25519": ["X25519PrivateKey.generate"],
    "nacl.bindings": ["randombytes"],
}
# Each of these has a generator in native code, which the hook cannot reach.
_OWN_GENERATORS = ["torch", "tensorflow", "polars", "uuid_utils", "fastuuid"]
# Code that uses one of these names may make a seed that differs at each start.
_CLOCKS = {"getpid", "monotonic", "monotonic_ns", "now", "perf_counter", "time", "time_ns", "today", "utcnow"}

is_on = False
_at_end: list[Callable[[], None]] = []


def begin() -> None:
    global is_on
    is_on = True
    for library in _DRAWING_FUNCTIONS:
        imports.after_import(library, _monitor_drawing_functions)
    for library in _OWN_GENERATORS:
        imports.after_import(library, _report_own_generator)
    reseeders.append(_on_reseed)


def at_end(undo: Callable[[], None]) -> None:
    """Registers a function that removes a slow wrapper. It is called in each copy, where monitoring is over."""
    _at_end.append(undo)


def wrap(owner: object, name: str, counts: Callable[[], bool] = lambda: True) -> None:
    """Reports the calls of a function that `counts` approves."""
    function = getattr(owner, name)

    def monitored(*arguments: Any, **keywords: Any) -> Any:
        if is_on and counts():
            report_draw(call_site())
        return function(*arguments, **keywords)

    # Programs keep what they import. A `partial` can later be pointed at the plain function, and then costs little.
    wrapper = _Wrapper(monitored)
    for attribute in ("__name__", "__qualname__", "__doc__", "__self__"):
        if hasattr(function, attribute):
            setattr(wrapper, attribute, getattr(function, attribute))
    wrapper.plain = function
    setattr(owner, name, wrapper)
    at_end(lambda: wrapper.__setstate__((function, (), None, wrapper.__dict__)))


class _Wrapper(partial):  # type: ignore[misc]
    def __get__(self, instance: object, owner: object = None) -> _Wrapper:
        """Keeps the wrapper from becoming a method in a class, like the built-in function that it stands for."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.plain,)


def call_site() -> str | None:
    """Returns where the draw that is under way comes from, or None if it is harmless."""
    frames = [frame for frame in _stack() if not _is_in(frame, _PASS_DRAWS_ON)]
    if not frames or _is_in(frames[0], _HARMLESS):
        return None
    importing = next((frame for frame in frames if frame.f_code.co_name == "<module>"), None)
    if importing is not None and _is_in(importing, _HARMLESS_AT_IMPORT):
        return None
    own_code = next((frame for frame in frames if not _is_library(frame)), frames[0])
    if own_code is frames[0]:
        return _location(own_code)
    return f"{_location(frames[0])}, reached from {_location(own_code)}"


def check_seed(seed: object) -> None:
    """Reports a seed that may have been worked out from the clock, such as `datetime.now().microsecond`.

    Such a generator is not reseeded, as its seed may be meant to hold for a day. Each sandbox must start the program.
    """
    if not is_on:
        return
    callers = [frame.f_code for frame in _stack() if not _is_in(frame, _PASS_DRAWS_ON)]
    is_written_out = isinstance(seed, (int, str, bytes)) and any(_has_constant(code, seed) for code in callers)
    if callers and not is_written_out and _CLOCKS.intersection(callers[0].co_names):
        report_draw(call_site())


def _has_constant(code: CodeType, value: object) -> bool:
    return any(type(constant) is type(value) and constant == value for constant in code.co_consts)


def report_draw(site: str | None) -> None:
    global is_on
    if is_on and site is not None:
        is_on = False
        _report("draw", site)


def _report(kind: str, text: str) -> None:
    try:
        findings = os.open(FINDINGS_FILE, os.O_WRONLY | os.O_APPEND)
    except OSError:
        # The snapshot has been taken.
        return
    os.write(findings, f"{kind} {text}\n".encode(errors="replace"))
    os.close(findings)


def _monitor_drawing_functions(module: Any) -> None:
    for path in _DRAWING_FUNCTIONS[module.__name__]:
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if hasattr(owner, name):
            wrap(owner, name)


def _report_own_generator(module: Any) -> None:
    _report("generator", module.__name__)


def _on_reseed() -> None:
    global is_on
    if is_monitored():
        lambda_hooks = sys.modules.get("snapshot_restore_py")
        if lambda_hooks is not None and lambda_hooks.get_after_restore():
            _report("restore-hook", "")
        return
    is_on = False
    while _at_end:
        _at_end.pop()()


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_in(frame: FrameType, modules: tuple[str, ...]) -> bool:
    # A package that is run with `-m` is named `__main__`, and its spec still has the true name.
    spec = frame.f_globals.get("__spec__")
    name = getattr(spec, "name", None) or frame.f_globals.get("__name__")
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _is_library(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return "-packages/" in path or path.startswith(("<", os.path.dirname(os.__file__)))


def _location(frame: FrameType) -> str:
    path = frame.f_code.co_filename.rpartition("-packages/")[2]
    if path.startswith("/app/"):
        path = path[len("/app/") :]
    return f"{path}:{frame.f_lineno}"
