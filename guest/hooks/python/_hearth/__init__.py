"""Hearth's hook for Python. It keeps the copies of a snapshot from sharing random numbers.

Every Python process of a sandbox loads it, so it imports nothing that is slow. Each library is patched only when the
program imports it.
"""

from __future__ import annotations

import _thread
import os
import posix
import sys
import time

from . import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

FINDINGS_FILE = "/run/hearth/hooks/findings"
_STARTED_AT = time.time()

# For each library, the module of this package that patches it, and the function there.
PATCHES = {
    "random": ("stdlib_random", "patch"),
    "numpy.random.bit_generator": ("numpy_random", "patch_bit_generators"),
    "numpy.random": ("numpy_random", "patch_global_generator"),
    "gunicorn.workers.workertmp": ("prefork_servers", "patch_gunicorn"),
    "uvicorn.supervisors.multiprocess": ("prefork_servers", "patch_uvicorn"),
}

# The functions that are called after each restore. The patches add them.
reseeders: list[Callable[[], None]] = []


def install() -> None:
    if is_monitored():
        from . import monitor

        monitor.begin()
    for library, (module, function) in PATCHES.items():
        imports.after_import(library, _load_later(module, function))
    if sys.version_info >= (3, 12):
        os.register_at_fork(before=_hide_warning_about_reseeder_thread)
    # The reseeder thread looks for this name.
    sys._hearth_reseed = reseed  # type: ignore[attr-defined]


def is_monitored() -> bool:
    """Returns whether the program is starting for a base snapshot that has yet to be taken."""
    return os.path.exists(FINDINGS_FILE)


def is_the_time(seed: object) -> bool:
    """Returns whether a seed is a recent reading of the clock.

    A program that seeds with the clock wants another sequence at each start, so such a seed counts as no seed.
    """
    if not isinstance(seed, (int, float)):
        return False
    now = time.time()
    return any((_STARTED_AT - 1) * unit <= seed <= now * unit for unit in (1, 1e3, 1e6, 1e9))


def counts_as_seed(seed: object) -> bool:
    """Returns whether a generator that the program has just given this seed must keep its sequence."""
    if seed is None or is_the_time(seed):
        return False
    monitor = sys.modules.get(f"{__name__}.monitor")
    if monitor is not None:
        monitor.check_seed(seed)
    return True


def reseed() -> None:
    """Reseeds every generator that the hook knows of.

    The reseeder thread calls this after each restore, and once before a base snapshot to show that it works.
    """
    failures = list(imports.failures)
    # A reseeder that fails must not keep the others from running.
    for reseeder in [*reseeders, _reseed_linked_in_openssl]:
        try:
            reseeder()
        except Exception as error:
            failures.append(f"{reseeder.__module__} ({error!r})")
    if failures:
        raise RuntimeError(f"Hearth's hook could not reseed: {', '.join(failures)}")


def _load_later(module: str, function: str) -> Callable[[object], None]:
    def patch(library: object) -> None:
        getattr(__import__(f"{__name__}.{module}", fromlist=[function]), function)(library)

    return patch


def _reseed_linked_in_openssl() -> None:
    """Reseeds the copies of OpenSSL whose symbols are hidden. The reseeder thread finds only a shared libcrypto."""
    ssl = sys.modules.get("_ssl")
    if hasattr(ssl, "RAND_add"):
        ssl.RAND_add(posix.urandom(48), 48)  # type: ignore[union-attr]
    cryptography = sys.modules.get("cryptography.hazmat.bindings._rust")
    library = getattr(getattr(cryptography, "_openssl", None), "lib", None)
    if hasattr(library, "RAND_add"):
        library.RAND_add(posix.urandom(48), 48, 48)  # type: ignore[union-attr]


def _hide_warning_about_reseeder_thread() -> None:
    """Silences Python's warning about a fork in a process with threads, if the program has started no thread."""
    if _thread._count() == 0:
        import warnings

        warnings.filterwarnings("ignore", r"This process .* is multi-threaded", DeprecationWarning)
