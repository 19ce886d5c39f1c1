"""One call on a GPU, as the host's part of the generated source sees it: memory, launches and effects."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.backends.cpu import layout
from jitgrad.ops.host import run_python
from jitgrad.ops.libraries import run_routine
from jitgrad.ops.random import draw_standard
from jitgrad.runtime.workspaces import MemoryLimit

FIRST_ROOM = 64  # Elements, for a buffer whose size only a kernel finds out.
MOST_STEPS = 100_000  # That are kept for replay.
Step = Callable[[], None]


class Stopped(Exception):
    """With a status and its values, laid out as a kernel on the CPU reports them."""

    def __init__(self, *values: Any) -> None:
        self.words = np.zeros(layout.HEADER_WORDS, np.int64)
        for k, value in enumerate(map(np.asarray, values)):
            self.words[k : k + 1].view(value.dtype)[0] = value


class Workspace:
    """What a kernel keeps between calls. Each allocation in the source has a slot."""

    def __init__(self, device: Any, limit: MemoryLimit, can_fail: bool) -> None:
        self.device, self.limit, self.limit_bytes = device, limit, limit.measure_bytes()
        self.buffers: dict[int, Any] = {}
        self.rooms: dict[int, int] = {}
        self.status = device.modules.numpy.zeros(layout.FAILURE_END, np.int64) if can_fail else None
        self.replays: dict[Any, Any] = {}  # They hold for these buffers only.

    def buffer(self, slot: int, dtype: Any, count: int) -> Any:
        if slot not in self.buffers or len(self.buffers[slot]) < count:
            self.wait()  # An earlier failure comes before any shortage.
            self.buffers.pop(slot, None)
            self.replays = {}
            size = count * np.dtype(dtype).itemsize
            shortage = Stopped(layout.OUT_OF_MEMORY, size if size < 2**63 else -1, slot)
            allocated_bytes = sum(buffer.nbytes for buffer in self.buffers.values())
            self.limit_bytes = self.limit.measure_bytes(allocated_bytes)
            if allocated_bytes + size > self.limit_bytes:
                raise shortage
            try:
                self.buffers[slot] = self.device.empty(dtype, count)
            except MemoryError:
                raise shortage from None
        return self.buffers[slot]

    def enlarge(self, needed: int, slot: int) -> None:
        self.rooms[slot], self.replays = 2 * int(needed), {}

    def release(self) -> None:
        self.buffers, self.rooms, self.replays = {}, {}, {}

    def wait(self) -> None:
        """For the launches so far, and stop if one has failed."""
        if self.status is None:
            return self.device.synchronize()
        if (words := self.device.download(self.status))[layout.STATUS]:
            raise Stopped(*words)

    def abandon(self) -> None:
        """A call ends early. Its launches must not outlive its arguments, nor its failure reach the next call."""
        if self.status is not None:
            self.status[...] = 0
        self.device.synchronize()


def size_of(shape: Sequence[Any]) -> int:
    return math.prod(max(int(extent), 0) for extent in shape)


def shaped(buffer: Any, shape: Sequence[Any]) -> Any:
    return buffer[: size_of(shape)].reshape([max(int(extent), 0) for extent in shape])


class Call:
    """`effects` has the results of the draws and callbacks of an earlier try, which are not made again.

    `steps` are kept for as long as repeating them would repeat the call.
    """

    def __init__(self, workspace: Workspace, kernels: dict[str, Any], effects: list[Any] | None) -> None:
        self.workspace, self.device, self.status = workspace, workspace.device, workspace.status
        self.kernels, self.budget = kernels, np.int64(workspace.limit_bytes // workspace.limit.budget_divisor)
        self.effects, self.effect_count = effects, 0
        self.steps: list[tuple[bool, Step]] | None = []

    def perform(self, step: Step, is_launch: bool) -> None:
        step()
        if self.steps is not None:
            self.steps.append((is_launch, step))
            self.steps = self.steps if len(self.steps) <= MOST_STEPS else None

    def for_replay(self) -> list[Step]:
        """Runs of launches become graphs. Libraries refuse to be part of one."""
        runs = itertools.groupby(self.steps or (), key=lambda step: step[0])
        groups = [(is_launch, [step for _, step in run]) for is_launch, run in runs]
        return [step for is_launch, run in groups for step in ([self.device.graph(run)] if is_launch else run)]

    def grid_size(self, wanted: int) -> np.int64:
        block = self.device.block_size
        return np.int64(block * min(max(-(-int(wanted) // block), 1), self.device.most_blocks))

    def launch(self, name: str, threads: int, *arguments: Any) -> None:
        (kernel, converters), block = self.kernels[name], min(int(threads), self.device.block_size)
        converted = tuple(convert(x) if convert else x for convert, x in zip(converters, arguments, strict=True))
        self.perform(partial(kernel, (int(threads) // block,), (block,), converted), is_launch=True)

    def library(self, name: str, options: dict[str, Any], operands: Sequence[Any], results: int) -> None:
        arrays = [shaped(*x) if isinstance(x, tuple) else x for x in operands]
        if name != "matmul" and self.status is not None:  # After a failure, pivots may point anywhere.
            self.perform(self.workspace.wait, is_launch=False)
        self.perform(partial(run_routine, self.device.modules, name, options, arrays, int(results)), is_launch=False)

    def room(self, slot: int) -> int:
        return self.workspace.rooms.get(slot, FIRST_ROOM)

    def allocate(self, slot: int, dtype: str, shape: Sequence[Any]) -> Any:
        return self.workspace.buffer(slot, dtype, size_of(shape))

    def grow(self, slot: int, count: int) -> Any:
        if len(old := self.workspace.buffers[slot]) < count:
            self.workspace.buffer(slot, old.dtype, 2 * int(count))[: len(old)] = old
        return self.workspace.buffers[slot]

    def wait(self) -> None:
        self.steps = None
        self.workspace.wait()

    def fetch(self, cell: Any) -> Any:
        self.wait()
        return self.device.download(cell[:1])[0]

    def fail(self, code: int, values: Sequence[Any]) -> None:
        self.wait()
        raise Stopped(code, *values)

    def once(self, effect: Callable[[], Sequence[np.ndarray]], targets: Sequence[tuple[Any, Any]]) -> None:
        self.wait()
        is_repeated = self.effects is not None and self.effect_count < len(self.effects)
        results = self.effects[self.effect_count] if self.effects and is_repeated else effect()
        self.effect_count += 1
        if self.effects is not None and not is_repeated:
            self.effects.append([np.array(result) for result in results])
        for target, result in zip(targets, results, strict=True):
            self.device.upload_to(shaped(*target).reshape(-1), np.ravel(result))

    def draw(self, kind: str, operands: Sequence[Any]) -> None:
        """NumPy draws on the host, so that the stream of numbers is its own."""
        lease, *bounds, target = operands
        out = shaped(*target)
        self.once(lambda: [draw_standard(kind, lease, bounds, out.shape, out.dtype)], [target])

    def python(self, operands: Sequence[Any], targets: Sequence[tuple[Any, Any]]) -> None:
        given = (self.device.download(shaped(*x)) if isinstance(x, tuple) else x for x in operands)
        self.once(partial(run_python, given), targets)
