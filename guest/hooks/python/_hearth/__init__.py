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

# What the patches have added, to be called after each restore.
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
    """Whether the program is starting for a base snapshot that has yet to be taken."""
    return os.path.exists(FINDINGS_FILE)


def is_the_time(seed: object) -> bool:
    """A program that seeds with the clock wants another sequence at each start, so that counts as no seed."""
    if not isinstance(seed, (int, float)):
        return False
    now = time.time()
    return any((_STARTED_AT - 1) * unit <= seed <= now * unit for unit in (1, 1e3, 1e6, 1e9))


def counts_as_seed(seed: object) -> bool:
    """Whether a generator that the program has just seeded with this must keep its sequence."""
    if seed is None or is_the_time(seed):
        return False
    monitor = sys.modules.get(f"{__name__}.monitor")
    if monitor is not None:
        monitor.check_seed(seed)
    return True


def reseed() -> None:
    """The reseeder thread calls this after each restore, and once before a base snapshot, to show that it works."""
    failures = list(imports.failures)
    # One that fails must not keep the others from running.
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
    """The reseeder thread finds each shared libcrypto. These modules may hold one whose symbols are hidden."""
    ssl = sys.modules.get("_ssl")
    if hasattr(ssl, "RAND_add"):
        ssl.RAND_add(posix.urandom(48), 48)  # type: ignore[union-attr]
    cryptography = sys.modules.get("cryptography.hazmat.bindings._rust")
    library = getattr(getattr(cryptography, "_openssl", None), "lib", None)
    if hasattr(library, "RAND_add"):
        library.RAND_add(posix.urandom(48), 48, 48)  # type: ignore[union-attr]


def _hide_warning_about_reseeder_thread() -> None:
    """Python warns of a fork in any process with threads, also where the program itself has started none."""
    if _thread._count() == 0:
        import warnings

        warnings.filterwarnings("ignore", r"This process .* is multi-threaded", DeprecationWarning)
