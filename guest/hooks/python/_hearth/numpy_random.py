"""Reseeds each NumPy generator that the system has seeded. One that the program has given a seed keeps its sequence.

NumPy's classes are compiled and cannot be patched. So the system's entropy is given a type of its own, by which the
generators that hold it are later found.
"""

from __future__ import annotations

import _thread
import gc
import pickle
import posix

from . import counts_as_seed, is_monitored, is_the_time, reseeders

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each search for a lock's generator reads the whole heap.
_MAX_MONITORED_GENERATORS = 200
_MAX_SAVED_STATES = 64


class _SystemEntropy(int):
    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class _Generators:
    """What is known of this process's generators."""

    def __init__(self) -> None:
        # These two are `numpy.random` and its own RandomState, once that module has been imported.
        self.module: Any = None
        self.global_state: Any = None
        self.is_global_unseeded = True
        # The hashes of the global generator's last saved states while it had no seed. Restoring one is no seed.
        self.saved_states: list[int] = []
        # Whether there may be generators besides the global one.
        self.has_others = False
        # The other generators, if they were found just before the snapshot. That saves each copy the search.
        self.found: list[Any] | None = None

    def draw_entropy(self, bits: int) -> int:
        self.has_others = True
        self.found = None
        return _SystemEntropy.from_bytes(posix.urandom(bits // 8), "big")

    def is_unseeded(self, bit_generator: Any) -> bool:
        if self.global_state is not None and bit_generator is self.global_state._bit_generator:
            return self.is_global_unseeded
        return _has_system_entropy(bit_generator._seed_seq) and not _was_given_a_state(bit_generator)

    def find_others(self) -> list[Any]:
        kinds = (self.module.BitGenerator, self.module.SeedSequence, self.module.RandomState)
        # The collector does not list what `gc.freeze` has set aside.
        was_frozen = gc.get_freeze_count() > 0
        gc.unfreeze()
        found = [item for item in gc.get_objects() if issubclass(type(item), kinds)]
        if was_frozen:
            gc.freeze()
        return [
            item for item in found if item is not self.global_state and item is not self.global_state._bit_generator
        ]

    def reseed(self) -> None:
        if self.module is None:
            return
        _MonitoredLock.check_last_use()
        had_others = self.has_others
        others = self.found
        if others is None:
            # A generator that was seeded with the clock has drawn no entropy, so a base snapshot always gets a search.
            others = self.find_others() if had_others or is_monitored() else []
        with _Unmonitored():
            if self.is_unseeded(self.global_state._bit_generator):
                self.global_state.seed()
            for item in others:
                self.reseed_one(item)
        self.has_others = had_others or bool(others)
        self.found = others if is_monitored() else None

    def reseed_one(self, item: Any) -> None:
        if isinstance(item, self.module.RandomState):
            if self.is_unseeded(item._bit_generator):
                # This drops the normal deviate that it may have kept for the next call.
                item.set_state(item._bit_generator.state)
        elif isinstance(item, self.module.SeedSequence):
            if _has_system_entropy(item):
                item.__init__(pool_size=item.pool_size)
        elif self.is_unseeded(item):
            item.__init__()


_generators = _Generators()


def patch_bit_generators(module: Any) -> None:
    """Makes new generators take their entropy from the hook. This runs before NumPy makes its global generator."""
    module.randbits = _generators.draw_entropy
    if is_monitored():
        _MonitoredLock.install(module)


def patch_global_generator(module: Any) -> None:
    _generators.module = module
    _generators.global_state = module.mtrand._rand
    _generators.has_others = False
    _track_global_seeds(module)
    reseeders.append(_generators.reseed)


def _track_global_seeds(module: Any) -> None:
    plain_seed = module.seed
    plain_get_state = module.get_state
    plain_set_state = module.set_state

    def state_hash() -> int:
        return hash(_state_of(_generators.global_state._bit_generator))

    def seed(seed: Any = None) -> None:
        _MonitoredLock.check_last_use()
        with _Unmonitored():
            plain_seed(seed)
        _generators.is_global_unseeded = not counts_as_seed(seed)

    def get_state(legacy: bool = True) -> Any:
        if _generators.is_global_unseeded:
            _generators.saved_states.append(state_hash())
            del _generators.saved_states[:-_MAX_SAVED_STATES]
        return plain_get_state(legacy)

    def set_state(state: Any) -> None:
        _MonitoredLock.check_last_use()
        with _Unmonitored():
            plain_set_state(state)
        _generators.is_global_unseeded = state_hash() in _generators.saved_states

    for function in (seed, get_state, set_state):
        function.__doc__ = getattr(module, function.__name__).__doc__
        function.__module__ = module.__name__
        function.__qualname__ = function.__name__
        setattr(module, function.__name__, function)


def _has_system_entropy(seed_sequence: object) -> bool:
    entropy = getattr(seed_sequence, "entropy", None)
    return isinstance(entropy, _SystemEntropy) or is_the_time(entropy)


def _was_given_a_state(bit_generator: Any) -> bool:
    """Returns whether the program has replaced a generator's state.

    That shows only in NumPy's default kind, PCG64, whose increment comes from its seed and never changes.
    """
    if not type(bit_generator).__name__.startswith("PCG64"):
        return False
    with _Unmonitored():
        as_seeded = type(bit_generator)(bit_generator._seed_seq)
        return bool(bit_generator.state["state"]["inc"] != as_seeded.state["state"]["inc"])


def _state_of(bit_generator: Any) -> bytes:
    with _Unmonitored():
        return pickle.dumps(bit_generator.state)


class _Unmonitored:
    """Marks a block in which the hook itself takes generators' locks, so that doing so does not count as a draw."""

    depth = 0

    def __enter__(self) -> None:
        _Unmonitored.depth += 1

    def __exit__(self, *_: object) -> None:
        _Unmonitored.depth -= 1


class _MonitoredLock(_thread.RLock):  # type: ignore[misc]
    """Detects a generator's draws. Taking this lock is the only step of a draw that Python code can see.

    Seeding takes the lock too. So a use is judged afterwards: it was a draw if the state has changed, and the generator
    has still been given no seed.
    """

    # The generator whose lock was taken last, its state before that, and the call site.
    last_use: tuple[Any, bytes, str | None] | None = None
    searches = 0
    owner: Any = None

    @classmethod
    def install(cls, module: Any) -> None:
        from . import monitor

        name = "RLock" if hasattr(module, "RLock") else "Lock"
        plain = getattr(module, name)
        setattr(module, name, cls)

        def remove() -> None:
            setattr(module, name, plain)
            del cls.__enter__

        monitor.at_end(remove)

    @classmethod
    def check_last_use(cls) -> None:
        if cls.last_use is None:
            return
        from . import monitor

        bit_generator, state_before, site = cls.last_use
        cls.last_use = None
        if _generators.is_unseeded(bit_generator) and _state_of(bit_generator) != state_before:
            monitor.report_draw(site)

    def __enter__(self) -> bool:  # type: ignore[override]
        from . import monitor

        if monitor.is_on and not _Unmonitored.depth and _generators.module is not None:
            self.check_last_use()
            if self.owner is None and self.searches == _MAX_MONITORED_GENERATORS:
                monitor.report_draw(monitor.call_site())
            elif self.find_owner() is not None and _generators.is_unseeded(self.owner):
                _MonitoredLock.last_use = (self.owner, _state_of(self.owner), monitor.call_site())
        return self.acquire()

    def find_owner(self) -> Any:
        if self.owner is None:
            _MonitoredLock.searches += 1
            holders = gc.get_referrers(self)
            self.owner = next((item for item in holders if isinstance(item, _generators.module.BitGenerator)), None)
        return self.owner
