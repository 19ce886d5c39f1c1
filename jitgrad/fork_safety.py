"""Delay `fork` until no other thread is compiling, because the child would inherit that thread's locks as held."""

import contextlib
import logging  # noqa: F401  Its fork hook takes a lock that Numba needs, so it must be registered first to run last.
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator

_RETRY_SECONDS = 0.01
_condition = threading.Condition()
_depths: Counter[int] = Counter()  # The nesting depth of `block_fork`, by thread identifier.
_held_during_fork = contextlib.ExitStack()


@contextlib.contextmanager
def block_fork() -> Iterator[None]:
    """Make a `fork` in another thread wait until the block ends. Such blocks never wait for each other."""
    thread = threading.get_ident()
    with _condition:
        _depths[thread] += 1
    try:
        yield
    finally:
        with _condition:
            _depths[thread] -= 1
            if not _depths[thread]:
                del _depths[thread]
            _condition.notify_all()


def _acquire_numba_lock() -> bool:
    """Acquire the lock that any Numba compilation holds, without blocking: its owner may enter `block_fork`."""
    module = sys.modules.get("numba.core.compiler_lock")
    if (compiler_lock := getattr(module, "global_compiler_lock", None)) is None:
        return True
    if is_acquired := compiler_lock._lock.acquire(blocking=False):
        _held_during_fork.callback(compiler_lock._lock.release)
    return is_acquired


def _wait_for_compilations() -> None:
    _condition.acquire()
    # Other threads may be waiting for a lock of a thread that forks while it compiles.
    while threading.get_ident() not in _depths and (_depths or not _acquire_numba_lock()):
        _condition.wait(_RETRY_SECONDS)


def _resume_compilations() -> None:
    _held_during_fork.close()
    _condition.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_wait_for_compilations, after_in_parent=_resume_compilations, after_in_child=_resume_compilations
    )
