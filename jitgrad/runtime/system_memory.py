"""Measure the host memory that this process may still allocate, including the limits of its cgroups."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class _Controller(NamedTuple):
    """The file names of a cgroup memory controller, and the `memory.stat` keys of its reclaimable page cache."""

    directory: str
    limit_file: str
    usage_file: str
    cache_keys: tuple[str, ...]


# By the controller field of /proc/self/cgroup, which is empty for cgroup v2.
_CONTROLLERS = {
    "": _Controller("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": _Controller(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
    ),
}


def measure_available_bytes() -> int:
    """Return the minimum of the system's available memory and the headroom of each enclosing cgroup."""
    return max(min([psutil.virtual_memory().available, *_measure_cgroup_headrooms()]), 0)


def _measure_cgroup_headrooms() -> Iterator[int]:
    """Yield the unused bytes of each limited cgroup. A batch scheduler sets its limit on an ancestor."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else ():
        _, name, path = line.split(":", 2)
        if controller := _CONTROLLERS.get(name):
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                # A container may mount only part of the hierarchy, and "max" means that there is no limit.
                with contextlib.suppress(OSError, ValueError):
                    yield _read_headroom(CGROUP_ROOT / controller.directory / ancestor, controller)


def _read_headroom(directory: Path, controller: _Controller) -> int:
    limit = int((directory / controller.limit_file).read_text())
    usage = int((directory / controller.usage_file).read_text())
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    return limit - usage + sum(int(statistics.get(key, 0)) for key in controller.cache_keys)
