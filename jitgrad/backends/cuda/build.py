"""Compile kernels: Numba gives PTX, and NVIDIA's linker assembles it. Neither needs a GPU."""

import re
from typing import Any
from unittest import mock

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda
from numba.cuda.core.compiler_lock import global_compiler_lock

from jitgrad.backends.cuda.intrinsics import FUNCTIONS, Pointer
from jitgrad.backends.cuda.source import Source

Architecture = tuple[int, int]


def ptx_by_kernel(source: Source, architecture: Architecture) -> dict[str, str]:
    namespace: dict[str, Any] = FUNCTIONS | {"__name__": __name__}
    exec(compile(source.text, "<jitgrad kernels>", "exec"), namespace)
    found = {}
    # numba-cuda looks for this alias when it first compiles, and NumPy 2.5 no longer has it.
    vars(np).setdefault("row_stack", np.vstack)
    for name, params in source.kernels.items():
        signature = [Pointer(FUNCTIONS[dtype]) if is_buffer else FUNCTIONS[dtype] for dtype, is_buffer in params]
        # numba-cuda would let LLVM assume that signed integers do not wrap.
        with global_compiler_lock, mock.patch("numba.cuda.cpython.numbers._int_arith_flags", return_value=[]):
            found[name] = cuda.compile_ptx(namespace[name], tuple(signature), cc=architecture)[0]
    return found


def assemble(ptx: str, architecture: Architecture) -> tuple[str, bytes]:
    """The kernel's symbol and its machine code. A driver older than the compiler can load that, but not the PTX."""
    options = LinkerOptions(arch="sm_{}{}".format(*architecture))
    code = Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").code
    return re.findall(r"\.entry (\w+)", ptx)[0], bytes(code)
