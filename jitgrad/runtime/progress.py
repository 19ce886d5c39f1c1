"""While a compilation is slow, keep one line on the terminal that says how far it has come."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TextIO

DELAY, INTERVAL = 2.0, 0.2  # Seconds.
_ERASE = "\r\x1b[K"
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"  # A line that wrapped could not be erased.


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty() and os.environ.get("TERM") != "dumb"
    except AttributeError, ValueError:  # It is None, a bare logger, or closed.
        return False


def _draw(stream: TextIO, text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # The terminal may have gone, which is no reason to stop compiling.
        stream.write(text)
        stream.flush()


@contextlib.contextmanager
def progress(name: str, first_phase: str = "") -> Iterator[Callable[[str], None]]:
    """Gives a function to call with the name of each later phase."""
    stream, phases = sys.stderr, [first_phase]
    if not _is_terminal(stream):
        yield phases.append
        return
    start, finished = time.monotonic(), threading.Event()

    # A thread, because one phase can spend a minute in a single call to LLVM.
    def tick() -> None:
        if finished.wait(DELAY):
            return
        while not finished.is_set():
            line = f"jitgrad: compiling {name!r}, {time.monotonic() - start:.0f} s: {phases[-1]}"
            # The cursor goes back to the start, so that other output covers the line rather than keeps it.
            _draw(stream, f"{_ERASE}{_WRAP_OFF}{line}{_WRAP_ON}\r")
            finished.wait(INTERVAL)
        _draw(stream, _ERASE)

    thread = threading.Thread(target=tick, name="jitgrad-progress", daemon=True)
    try:
        thread.start()
        yield phases.append
    finally:
        finished.set()
        if thread.is_alive():
            thread.join()
