"""Make Numba's parallel loops and parallel ufuncs raise the errors of the jitgrad functions that they call.

Numba discards an error on one of its worker threads and returns normally. Importing this module wraps the two
functions that generate a parallel launch. Code that does not call a jitgrad function is generated as before.
"""

import functools
from typing import Any

from llvmlite import ir
from numba.np.ufunc import parallel
from numba.parfors import parfor_lowering

from jitgrad.backends.cpu.numba_bridge import WORD, call_symbol, cgutils

_build_gufunc_kernel, _call_parallel_gufunc = parallel.build_gufunc_kernel, parfor_lowering.call_parallel_gufunc


def _calls_jitgrad(library: Any) -> bool:
    library._ensure_finalized()  # Links the callees.
    return any(function.name == "jitgrad_call_site" for function in library._final_module.functions)


@functools.wraps(_build_gufunc_kernel)
def _build_checked_launcher(library: Any, context: Any, *args: Any) -> Any:
    """Return a launcher that leaves a worker thread's error set on the launching thread."""
    launcher = _build_gufunc_kernel(library, context, *args)
    if not _calls_jitgrad(library):
        return launcher
    checked = context.codegen().create_library("jitgrad_launcher")
    module = checked.create_ir_module("jitgrad_launcher")
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * 4)
    function = ir.Function(module, signature, f"{launcher.name}.checked")
    builder = ir.IRBuilder(function.append_basic_block())
    error_count = call_symbol(builder, "begin_parallel_region")
    builder.call(cgutils.get_or_insert_function(module, signature, launcher.name), function.args)
    call_symbol(builder, "end_parallel_region", error_count)
    builder.ret_void()
    checked.add_ir_module(module)
    checked.add_linking_library(launcher.library)
    return launcher._replace(library=checked, name=function.name)


@functools.wraps(_call_parallel_gufunc)
def _call_checked_loop(lowerer: Any, body: Any, *args: Any) -> None:
    """Generate a `prange` loop, followed by a return from the function if its launcher has set an error."""
    _call_parallel_gufunc(lowerer, body, *args)
    if _calls_jitgrad(body.library):
        builder = lowerer.builder
        with builder.if_then(builder.icmp_signed("!=", call_symbol(builder, "is_error_set"), WORD(0)), likely=False):
            lowerer.context.call_conv.return_exc(builder)


parallel.build_gufunc_kernel, parfor_lowering.call_parallel_gufunc = _build_checked_launcher, _call_checked_loop
