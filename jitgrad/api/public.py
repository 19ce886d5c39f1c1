"""The decorators. Each gives a function that compiles on its first call, and has `lower` and `cache_info`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

from jitgrad.api.compiled import decorate
from jitgrad.api.function import Function
from jitgrad.api.gradient import Gradient
from jitgrad.api.jacobians import Hessian, Jacobian
from jitgrad.api.mapping import Mapping
from jitgrad.api.products import hvp
from jitgrad.api.sparse import Sparse
from jitgrad.api.staging import Jit
from jitgrad.tracing.table import implements

Bytes = float | None
Device = Literal["cpu", "cuda"] | None
Numbers = int | Sequence[int]


def _numbers(argnums: Numbers) -> int | tuple[int, ...]:
    return tuple(map(operator.index, argnums)) if isinstance(argnums, Sequence) else operator.index(argnums)


def _sparse(
    fun: Any, argnums: Numbers, has_options: bool, memory_limit: Bytes, device: Device, is_hessian: bool
) -> Any:
    if has_options:
        raise TypeError("sparse=True cannot be combined with has_aux or holomorphic")
    return decorate(fun, lambda f: Sparse(f, _numbers(argnums), is_hessian), memory_limit, device)


def jit[**Params = ..., Result = Any](
    fun: Callable[Params, Result] | None = None, *, memory_limit: Bytes = None, device: Device = None
) -> Function[Params, Result]:
    """Compile a function. It returns, raises and writes to its arguments as it does in plain NumPy."""
    return decorate(fun, Jit, memory_limit, device)


def grad[**Params = ...](
    fun: Callable[Params, Any] | None = None,
    argnums: Numbers = 0,
    has_aux: bool = False,
    *,
    memory_limit: Bytes = None,
    device: Device = None,
) -> Function[Params]:
    """Compile the gradient of a function that returns a real scalar.

    The gradient is with respect to argument `argnums`, and has its structure, shapes and dtypes. A
    sequence of argument numbers gives a tuple. With `has_aux`, the function returns `(value, aux)`
    and the result is `(gradient, aux)`. The caller's arrays are never changed.
    """
    return decorate(fun, lambda f: Gradient(f, _numbers(argnums), has_aux, keeps_value=False), memory_limit, device)


def value_and_grad[**Params = ...](
    fun: Callable[Params, Any] | None = None,
    argnums: Numbers = 0,
    has_aux: bool = False,
    *,
    memory_limit: Bytes = None,
    device: Device = None,
) -> Function[Params]:
    """Like `grad`, but gives `(value, gradient)`, or with `has_aux`, `((value, aux), gradient)`."""
    return decorate(fun, lambda f: Gradient(f, _numbers(argnums), has_aux, keeps_value=True), memory_limit, device)


def jacobian[**Params = ...](
    fun: Callable[Params, Any] | None = None,
    argnums: Numbers = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    sparse: bool = False,
    memory_limit: Bytes = None,
    device: Device = None,
) -> Function[Params]:
    """Compile the Jacobian, in whichever mode is cheaper. Its shape is the result's followed by the argument's.

    With `sparse`, it is a `scipy.sparse.csr_array` with a row per element of the results and a column
    per element of the differentiated arguments, whose pattern holds for every value of those.
    """
    if sparse:
        return _sparse(fun, argnums, has_aux or holomorphic, memory_limit, device, is_hessian=False)
    return decorate(
        fun, lambda f: Jacobian(f, _numbers(argnums), has_aux, holomorphic, "cheaper"), memory_limit, device
    )


def jacfwd[**Params = ...](
    fun: Callable[Params, Any] | None = None,
    argnums: Numbers = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    memory_limit: Bytes = None,
    device: Device = None,
) -> Function[Params]:
    """`jacobian` in forward mode, whose cost grows with the size of the argument."""
    return decorate(
        fun, lambda f: Jacobian(f, _numbers(argnums), has_aux, holomorphic, "forward"), memory_limit, device
    )


def jacrev[**Params = ...](
    fun: Callable[Params, Any] | None = None,
    argnums: Numbers = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    memory_limit: Bytes = None,
    device: Device = None,
) -> Function[Params]:
    """`jacobian` in reverse mode, whose cost grows with the size of the result."""
    return decorate(
        fun, lambda f: Jacobian(f, _numbers(argnums), has_aux, holomorphic, "reverse"), memory_limit, device
    )


def hessian[**Params = ...](
    fun: Callable[Params, Any] | None = None,
    argnums: Numbers = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    *,
    sparse: bool = False,
    memory_limit: Bytes = None,
    device: Device = None,
) -> Function[Params]:
    """Compile the second derivative, as forward mode over reverse mode. `sparse` is as for `jacobian`."""
    if sparse:
        return _sparse(fun, argnums, has_aux or holomorphic, memory_limit, device, is_hessian=True)
    return decorate(fun, lambda f: Hessian(f, _numbers(argnums), has_aux, holomorphic), memory_limit, device)


def vmap(
    fun: Callable[..., Any] | None = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_size: int | None = None,
    memory_limit: Bytes = None,
    device: Device = None,
) -> Function:
    """Compile a loop of `fun` over axis `in_axes` of its arguments, with the results stacked along `out_axes`.

    `in_axes` is an axis, or a tuple with one per positional argument; None shares an argument among
    all the examples. Keyword arguments are mapped along their first axis.
    """
    return decorate(fun, lambda f: Mapping(f, in_axes, out_axes, axis_size), memory_limit, device)


# Used inside a traced function, these must not be traced into.
for _transformation in (jit, grad, value_and_grad, jacobian, jacfwd, jacrev, hessian, hvp, vmap):
    implements(_transformation)(_transformation)
