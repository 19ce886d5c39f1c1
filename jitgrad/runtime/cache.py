"""The disk cache. An entry that is missing, damaged or unwritable is simply a miss."""

import contextlib
import functools
import gc
import hashlib
import importlib.machinery
import os
import platform
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import platformdirs

from jitgrad.ops.lapack import get_lapack_integer_bits
from jitgrad.processor import cpu

SIZE_LIMIT = 2**28  # Bytes.
_OURS = re.compile(r"[0-9a-f]{64}(\.kernel|\w+\.partial)")  # The user may keep other files in the folder.
_LABEL = re.compile(rb"# ([^\n]*)\n")  # Follows the checksum.


class Entry(NamedTuple):
    last_use: float
    size: int
    path: Path

    def label(self) -> str:
        """What it was first compiled for. Equal functions share an entry."""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            if found := _LABEL.match(file.read(1024), 32):
                return found[1].decode(errors="replace")
        return ""


def folder() -> Path:
    return Path(os.environ.get("JITGRAD_CACHE_DIR") or platformdirs.user_cache_dir("jitgrad"))


@functools.cache
def _environment() -> bytes:
    """A digest of everything other than the program that the machine code depends on."""
    versions = [metadata.version(name) for name in ("numba", "llvmlite", "numpy", "scipy")]
    digest = hashlib.sha256(
        repr(
            (
                sys.version,
                importlib.machinery.EXTENSION_SUFFIXES,
                cpu(),
                platform.libc_ver(),
                versions,
                get_lapack_integer_bits(),
            )
        ).encode()
    )
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_writable_by_others(status: os.stat_result) -> bool:
    """An entry is machine code, so it is trusted only if no other user could have written it."""
    if sys.platform == "win32":  # Access is controlled by the ACL that `mkdir(mode=0o700)` gives the directory.
        return False
    return status.st_uid not in (0, os.geteuid()) or bool(status.st_mode & 0o022)


def _read(key: str) -> bytes | None:
    path = folder() / f"{key}.kernel"
    try:
        with path.open("rb") as file:
            facts, content = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    if _is_writable_by_others(facts) or content[:32] != _checksum(key, content[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content[32:]


def _write(key: str, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, scratch = tempfile.mkstemp(".partial", key, folder())
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            os.replace(scratch, folder() / f"{key}.kernel")
        finally:
            Path(scratch).unlink(missing_ok=True)
            evict(SIZE_LIMIT)


def entries() -> list[Entry]:
    """The most recently used first. What a killed process has left is among them."""
    found = []
    for path in folder().glob("*"):
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process may be evicting.
                if stat.S_ISREG((facts := path.lstat()).st_mode):
                    found.append(Entry(facts.st_mtime, facts.st_size, path))
    return sorted(found, reverse=True)


def evict(limit: int) -> list[Entry]:
    """Keep the most recently used entries that fit within `limit` bytes, and give those that were removed."""
    total, removed = 0, []
    for entry in entries():
        if (total := total + entry.size) > limit or not limit:
            entry.path.unlink(missing_ok=True)
            removed.append(entry)
    return removed


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Compiling makes many objects that stay alive, and looking through them would take a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_or_make(description: str, compile_it: Callable[[], bytes], label: str = "") -> tuple[bytes, bool]:
    """The entry that `description` determines, and whether it was on disk. `label` is only for listings."""
    key = hashlib.sha256(_environment() + description.encode()).hexdigest()
    if content := _read(key):
        return content.partition(b"\n")[2], True
    with _without_collection():
        payload = compile_it()
    _write(key, f"# {repr(label[:100])[1:-1]}\n".encode() + payload)
    return payload, False
