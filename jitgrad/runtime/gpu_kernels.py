"""A compiled program for a GPU: it takes the arguments, runs or replays the launches, and hands back the results."""

import base64
import dataclasses
import json
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np

from jitgrad.backends.cpu import layout
from jitgrad.backends.cuda.scalars import OUTGROWN, run_in_python
from jitgrad.backends.cuda.source import Source, generate
from jitgrad.errors import JitgradError
from jitgrad.ir.interface import Interface
from jitgrad.ir.nodes import Program
from jitgrad.ir.values import complex_dtype, real_dtype, variable_of
from jitgrad.runtime import cache, devices
from jitgrad.runtime.launching import Call, Step, Stopped, Workspace, shaped, size_of
from jitgrad.runtime.workspaces import MemoryLimit
from jitgrad.tracing.device_arrays import handed_back

MOST_REPLAYS = 8
NO_MATCH = b""
Result = tuple[Any, Any]  # A buffer and a shape.


class _Replay(NamedTuple):
    steps: list[Step]
    results: list[Result]  # With a number in place of a buffer that the call is given.


def _as_reals(array: Any) -> Any:
    flat = array.reshape(-1)
    return flat.view(real_dtype(flat.dtype)) if flat.dtype.kind == "c" else flat


class GpuKernel:
    """Like a kernel for the CPU, it gives a tuple of results, or bytes: none if a guard fails, or else a report."""

    def __init__(
        self, source: Source, compiled: dict[str, Any], interface: Interface, limit: MemoryLimit, library: str
    ) -> None:
        self.source, self.interface, self.limit, self.library = source, interface, limit, library
        self.device, host = devices.device(), run_in_python(source.text, {})
        self.start, self.run = host["start"], host["run"]
        with self.device.selected():
            self.kernels = {
                name: (kernel, [None if is_buffer else np.dtype(t).type for t, is_buffer in source.kernels[name]])
                for name, kernel in self.device.load(source.text, compiled).items()
            }
            self.workspace = Workspace(self.device, limit, source.can_fail)
        self.lock = threading.Lock()

    def parameters(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Scalars, and flat arrays where the caller has them. None if the inputs are not of this kernel's types."""
        sizes: dict[Any, int] = {}
        found, kinds = [], self.source.params[len(self.interface.extents) :]
        for port, (_, is_buffer), value in zip(self.interface.inputs, kinds, inputs, strict=True):
            if not port.takes(value, self.device.array_type if port.kind == "device" else np.ndarray):
                return None
            sizes.update(zip(map(variable_of, port.var.shape), getattr(value, "shape", ()), strict=False))
            if port.kind == "device" and not self.device.holds(value):
                raise JitgradError("an argument is on another GPU than the first that jitgrad used in this process")
            if port.kind != "device":
                value = np.asarray(id(value) if port.kind == "object" else value, port.var.dtype)
            elif not is_buffer:
                value = self.device.download(value)
            found.append(_as_reals(value) if is_buffer else value[()])
        return [*(np.int64(sizes[extent]) for extent in self.interface.extents), *found]

    def __call__(self, *inputs: Any) -> tuple[Any, ...] | bytes:
        with self.device.selected(), np.errstate(all="ignore"):
            if (parameters := self.parameters(inputs)) is None or (outputs := self.start(*parameters)) is None:
                return NO_MATCH
            if not self.lock.acquire(blocking=False):  # Another thread is in a call, or this is within a callback.
                return self.complete(Workspace(self.device, self.limit, self.source.can_fail), parameters, outputs)
            try:
                return self.complete(self.workspace, parameters, outputs)
            finally:
                self.lock.release()

    def complete(self, workspace: Workspace, parameters: list[Any], outputs: list[Any]) -> tuple[Any, ...] | bytes:
        """If a buffer turns out too small, it is made larger and the call starts again."""
        effects: list[Any] | None = [] if self.source.can_outgrow else None
        saved = {k: parameters[k].copy() for k in self.source.write_backs if self.source.can_outgrow}
        while True:
            call = Call(workspace, self.kernels, effects)
            try:
                return self.attempt(call, parameters, outputs)
            except Stopped as stopped:
                report = stopped.words
            if report[layout.STATUS] != OUTGROWN:
                break
            workspace.enlarge(*report[layout.FAILURE_VALUES :][:2])
            for k, contents in saved.items():
                parameters[k][...] = contents
        report[layout.ACTED] = bool(call.effect_count or (call.steps != [] and self.source.write_backs))
        if report[layout.STATUS] == layout.OUT_OF_MEMORY:
            report[layout.APPLIED_LIMIT] = workspace.limit_bytes
            workspace.release()
        return report.tobytes()

    def free_workspace(self) -> None:
        """Free the buffers that are retained between calls, unless a call is using them."""
        if self.lock.acquire(blocking=False):
            self.workspace.release()
            self.lock.release()

    def attempt(self, call: Call, parameters: list[Any], outputs: list[Any]) -> tuple[Any, ...]:
        # What comes from the host or goes back to it has a slot, so that its address stays the same.
        workspace, given = call.workspace, list(parameters)
        for k, x in enumerate(parameters):
            if type(x) is np.ndarray:
                given[k] = workspace.buffer(-1 - k, x.dtype, len(x))[: len(x)]
                self.device.upload_to(given[k], x)
        for dtype, shape in outputs:
            make = self.device.empty if self.library else partial(workspace.buffer, -1 - len(given))
            given.append(make(dtype, size_of(shape)))
        try:
            results = self.run_or_replay(call, given)
        except BaseException:
            workspace.abandon()
            raise
        finally:
            for k in (k for k in self.source.write_backs if given[k] is not parameters[k]):
                parameters[k][...] = self.device.download(given[k])
        return tuple(self.result(k, given, *result) for k, result in enumerate(results))

    def run_or_replay(self, call: Call, given: list[Any]) -> list[Result]:
        """The second call with the same scalars and addresses is recorded, and later ones replay it."""
        workspace, replays = call.workspace, call.workspace.replays
        key = tuple(x.tobytes() if isinstance(x, np.generic) else self.device.address(x) for x in given)
        if replay := replays.get(key):
            for step in replay.steps:
                step()
            results = replay.results
        else:
            # Kept steps must not keep the caller's memory, or its addresses would never come again.
            lent = [x if isinstance(x, np.generic) else self.device.unowned(x) for x in given]
            numbers = {id(x): k for k, x in enumerate(lent)}
            results = [(numbers.get(id(buffer), buffer), shape) for buffer, shape in self.run(call, *lent)]
            if call.steps is not None and replays is workspace.replays:
                replays[key] = _Replay(call.for_replay(), results) if key in replays else None
                if len(replays) > MOST_REPLAYS:
                    del replays[next(iter(replays))]
        workspace.wait()
        return results

    def result(self, k: int, given: list[Any], place: Any, shape: Any) -> Any:
        array = shaped(given[place] if isinstance(place, int) else place, shape)
        if k in self.source.paired:
            array = array.reshape(-1).view(complex_dtype(array.dtype)).reshape(array.shape[:-1])
        if self.interface.result_kinds[k] != "array":
            return self.device.download(array)[()]
        if not self.library:
            return self.device.download(array)
        if not isinstance(place, int):  # It is in the workspace.
            array = array.copy()
            self.device.synchronize()
        return handed_back(array, self.library)


def _compile(program: Program, interface: Interface) -> bytes:
    source = dataclasses.replace(generate(program, interface), lines={})
    compiled = devices.device().compile(source)
    encoded = {name: (symbol, base64.b64encode(code).decode()) for name, (symbol, code) in compiled.items()}
    return json.dumps([dataclasses.asdict(source), encoded]).encode()


def kernel_for(
    description: str,
    lowered: Callable[[], Program],
    interface: Interface,
    limit: MemoryLimit,
    events: Counter[str],
    name: str,
    library: str,
) -> GpuKernel:
    """`library` is the one whose arrays the results are to be, if they are to stay on the GPU."""
    version = "" if devices.is_simulated() else metadata.version("numba-cuda")
    description = f"cuda {version} {devices.device().architecture} {description}"
    entry, hit = cache.read_or_make(description, lambda: _compile(lowered(), interface), name)
    events["disk_hits" if hit else "compiles"] += 1
    fields, encoded = json.loads(entry)
    compiled = {name: (symbol, base64.b64decode(code)) for name, (symbol, code) in encoded.items()}
    return GpuKernel(Source(**fields), compiled, interface, limit, library)
