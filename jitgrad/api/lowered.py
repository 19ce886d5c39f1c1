"""The stages of one specialisation, from the trace to machine code."""

import functools
from dataclasses import replace
from types import CodeType
from typing import Any

from jitgrad.api.memory import Attempt
from jitgrad.api.staging import Staged
from jitgrad.autodiff.singular.markers import check_markers_last, remove_markers
from jitgrad.errors import JitgradError
from jitgrad.ir.blocks import captured_by, close
from jitgrad.ir.nodes import Program
from jitgrad.runtime import devices, kernels

_PROGRAMS = ("forward_ir", "backward_ir", "optimized_ir")


class Lowered:
    """The stages of one specialisation. Each is made when it is first asked for, and prints legibly."""

    def __init__(self, staged: Staged, attempt: Attempt, is_transformed: bool = False) -> None:
        self.staged, self.attempt, self.is_transformed = staged, attempt, is_transformed

    @property
    def forward_ir(self) -> Program:
        """The function as traced, before any transformation."""
        traced = self.staged.trace
        if type(self.staged) is not Staged or not self.is_transformed:
            return traced.program
        return replace(close(traced.bodies[0], captured_by(traced.bodies[0])), name=traced.program.name)

    @functools.cached_property
    def backward_ir(self) -> Program:
        """The forward and backward passes together. For `jit` there is only the first."""
        with self.attempt.apply():
            program = self.staged.differentiated()
        if self.attempt.takes_limits:
            return replace(program, body=remove_markers(program.body))
        return check_markers_last(program)

    @functools.cached_property
    def optimized_ir(self) -> Program:
        """Loops over buffers, as the source is generated from them."""
        from jitgrad.optimize.pipeline import optimize  # A cache hit can do without the passes.

        return optimize(self.backward_ir, self.staged.trace.device)

    @functools.cached_property
    def generated(self) -> Any:
        if self.staged.trace.device == "cpu":
            return kernels.builder().generate(self.optimized_ir, self.staged.interface)
        from jitgrad.backends.cuda.source import generate

        return generate(self.optimized_ir, self.staged.interface)

    def generated_for(self, device: str) -> Any:
        if device != self.staged.trace.device:
            wanted = {"cpu": "`llvm` and `asm` are", "cuda": "`ptx` is"}[device]
            raise JitgradError(f'{wanted} for device="{device}", and this is compiled for the other')
        return self.generated

    @property
    def source(self) -> str:
        """What Numba compiles."""
        return self.generated.text

    @property
    def llvm(self) -> str:
        return kernels.builder().llvm_for(self.generated_for("cpu"))

    @property
    def asm(self) -> str:
        return kernels.builder().assembly_for(self.generated_for("cpu"))

    @property
    def ptx(self) -> str:
        return devices.ptx_of(self.generated_for("cuda"))

    def explain(self) -> str:
        """What was fused, vectorised and threaded, what the tape stores, and which guards apply."""
        from jitgrad.api.explaining import explain

        is_on_gpu = self.staged.trace.device == "cuda"
        widths = {} if is_on_gpu else kernels.builder().vector_widths(self.optimized_ir, self.staged.interface)
        return explain(self.staged.trace, self.optimized_ir, widths)

    def __repr__(self) -> str:
        return "\n\n".join(f"# {stage}\n{str(getattr(self, stage)).rstrip()}" for stage in (*_PROGRAMS, "source"))

    def graph(self, stage: str = "backward_ir") -> Any:
        """The dataflow of a stage, as a `graphviz.Digraph`. Needs the `notebook` extra."""
        from jitgrad.views.graph import dataflow

        if stage not in _PROGRAMS:
            raise ValueError(f"stage is one of {', '.join(_PROGRAMS)}, and cannot be {stage!r}")
        return dataflow(getattr(self, stage))

    def _repr_html_(self) -> str:
        from jitgrad.views.page import page, plain_page

        # A trace guards the code of each function that it has entered.
        functions = [known for known in self.staged.trace.outside.objects.values() if isinstance(known, CodeType)]
        stages = {name: functools.partial(getattr, self, name) for name in (*_PROGRAMS, "source")}
        try:
            return page(functions, stages, drawn="backward_ir")
        except ModuleNotFoundError as error:
            return plain_page(str(self), error)
