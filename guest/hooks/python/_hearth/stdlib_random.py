"""Reseeds each `random.Random` that the system has seeded. One that the program has given a seed keeps its sequence."""

from __future__ import annotations

import os
import sys
from _weakref import ref

from . import counts_as_seed, is_monitored, reseeders

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MAX_SAVED_STATES = 64
# These modules of pre-fork servers seed each worker with bytes from the system.
_SEED_THEIR_WORKERS = ("gunicorn.util", "tornado.process")

# The generators that the system has seeded, by id, as a subclass need not be hashable.
_unseeded: dict[int, ref[Any]] = {}
# The hashes of those generators' last saved states. A generator that is set to such a state still counts as unseeded.
_saved_states: list[int] = []


def patch(random: Any) -> None:
    # The program may have a module of this name itself.
    if not hasattr(random, "_inst"):
        return
    plain_seed = random.Random.seed
    _track_seeds(random.Random)
    # The module's functions were bound to the plain methods.
    for name in ("seed", "getstate", "setstate"):
        setattr(random, name, getattr(random._inst, name))
    _mark(random._inst, is_unseeded=True)
    # Python itself reseeds the module's generator in a forked child.
    os.register_at_fork(after_in_child=lambda: _mark(random._inst, is_unseeded=True))

    def reseed() -> None:
        for reference in list(_unseeded.values()):
            generator = reference()
            if generator is not None:
                plain_seed(generator)

    reseeders.append(reseed)
    if is_monitored():
        _monitor_draws(random)


def _mark(generator: object, *, is_unseeded: bool) -> None:
    key = id(generator)
    # The method is bound now, because a generator may be collected after the interpreter has cleared this module.
    forget = _unseeded.pop
    if is_unseeded:
        _unseeded[key] = ref(generator, lambda _: forget(key, None))
    else:
        forget(key, None)


def _track_seeds(generator_class: Any) -> None:
    plain_seed = generator_class.seed
    plain_getstate = generator_class.getstate
    plain_setstate = generator_class.setstate

    def seed(self: Any, a: Any = None, version: int = 2) -> None:
        plain_seed(self, a, version)
        is_seeded_by_server = sys._getframe(1).f_globals.get("__name__") in _SEED_THEIR_WORKERS
        _mark(self, is_unseeded=is_seeded_by_server or not counts_as_seed(a))

    def getstate(self: Any) -> Any:
        state = plain_getstate(self)
        if id(self) in _unseeded:
            _saved_states.append(hash(state))
            del _saved_states[:-_MAX_SAVED_STATES]
        return state

    def setstate(self: Any, state: Any) -> None:
        plain_setstate(self, state)
        _mark(self, is_unseeded=hash(plain_getstate(self)) in _saved_states)

    for method in (seed, getstate, setstate):
        plain = getattr(generator_class, method.__name__)
        method.__doc__ = plain.__doc__
        method.__qualname__ = plain.__qualname__
        setattr(generator_class, method.__name__, method)


def _monitor_draws(random: Any) -> None:
    from . import monitor

    # `random._urandom` differs from `os.urandom` if `random` was imported before the hook.
    random._urandom = os.urandom

    def monitor_method(name: str) -> None:
        plain = getattr(random.Random, name)

        def method(self: Any, *arguments: Any) -> Any:
            if monitor.is_on and id(self) in _unseeded:
                monitor.report_draw(monitor.call_site())
            return plain(self, *arguments)

        method.__name__ = name
        setattr(random.Random, name, method)
        monitor.at_end(lambda: delattr(random.Random, name))

    # Every other method draws through these two.
    for name in ("random", "getrandbits"):
        monitor_method(name)
        monitor.wrap(random, name, counts=lambda: id(random._inst) in _unseeded)
