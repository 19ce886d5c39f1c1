"""A NumPy function as an operation of PyTorch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.api import containers
from jitgrad.api.compiled import Compiled
from jitgrad.api.function import Function
from jitgrad.api.marks import Marked
from jitgrad.extras import require
from jitgrad.interop.torch.passes import Forward, Holder, Slot
from jitgrad.tracing.values import NUMBERS

torch = require("torch", extra="torch")
__all__ = ["to_torch"]
_RESULTS = (np.ndarray, torch.Tensor, *NUMBERS)


class to_torch(Marked):
    """Compile a function of arrays to one of tensors, which PyTorch can differentiate to any order, in both modes.

    Tensors anywhere in the arguments reach `fun` as arrays, and are never changed. Other arguments reach it as they
    are. Each number or array in its result becomes a tensor.
    """

    def __init__(self, fun: Callable[..., Any]) -> None:
        super().__init__(fun)
        self.forward = Compiled(Forward(fun)).dispatch

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _apply(self.forward, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _around, (self.forward,)  # That carries the function's source, where `fun` alone would not.


def _around(forward: Function) -> to_torch:
    return to_torch(forward.__wrapped__)


@torch.compiler.disable  # Or `torch.compile` would trace into jitgrad's own compiler.
def _apply(forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    tensors: list[Any] = []
    positional = [_argument(item, tensors) for item in args]
    named = {name: _argument(item, tensors) for name, item in kwargs.items()}
    tracked = tuple(map(_is_tracked, tensors))
    returned = forward(tuple(map(_as_array, tensors)), tracked, named, *positional)
    results: list[Any] = []
    if True not in tracked:
        skeleton = _emptied(returned, _RESULTS, results)
        return _rebuilt(skeleton, [*map(_as_tensor, results)])
    value, *kept = returned
    skeleton = _emptied(value, _RESULTS, results)
    return _rebuilt(skeleton, _Operation.apply((results, skeleton, *kept), *tensors))


def _argument(item: Any, tensors: list[Any]) -> Any:
    count, skeleton = len(tensors), _emptied(item, torch.Tensor, tensors)
    if len(tensors) == count:
        return item
    return skeleton if type(skeleton) is Slot else Holder(skeleton)


class _Operation(torch.autograd.Function):  # type: ignore[name-defined]
    """Puts a call that has just run on PyTorch's graph."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Any) -> tuple[Any, ...]:
        results, ctx.skeleton, ctx.derivatives, arrays, ctx.scalars = call
        # As saved tensors, PyTorch frees the residuals after the backward pass, and detects changes to the arguments.
        saved = *tensors, *map(_as_tensor, arrays)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        outputs = tuple(map(_as_tensor, results))
        ctx.dtypes = [output.dtype for output in outputs]
        return outputs

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        derivatives, saved = ctx.derivatives, ctx.saved_tensors
        if any(map(_is_tracked, (*saved, *cotangents))):
            cotangent = _rebuilt(ctx.skeleton, cotangents)
            gradients = _apply(derivatives.differentiable_gradients, (*saved, *ctx.scalars), cotangent)
        else:
            cotangent = _rebuilt(ctx.skeleton, [*map(_as_array, cotangents)])
            gradients = map(_as_tensor, derivatives.gradients((*map(_as_array, saved), *ctx.scalars), cotangent))
        by_input = [None] * len(ctx.needs_input_grad)
        for k, gradient in zip(derivatives.wrt, gradients, strict=True):
            by_input[k + 1] = gradient
        return tuple(by_input)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        derivatives, saved = ctx.derivatives, (*ctx.saved_tensors, *ctx.scalars)
        tangent = _apply(derivatives.differentiable_tangents, saved, [tangents[k] for k in derivatives.wrt])
        changes: list[Any] = []
        _emptied(tangent, _RESULTS, changes)
        pairs = zip(changes, ctx.dtypes, strict=True)
        return tuple(change if dtype.is_floating_point or dtype.is_complex else None for change, dtype in pairs)


def _is_tracked(tensor: Any) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _as_array(tensor: Any) -> Any:
    """Shares the tensor's memory, unless that is lazily conjugated. Kernels take CUDA tensors as they are."""
    return tensor.numpy(force=True) if tensor.is_cpu else tensor.resolve_conj().resolve_neg()


def _as_tensor(array: Any) -> Any:
    return array if isinstance(array, torch.Tensor) else torch.from_numpy(np.asarray(array))


def _emptied(tree: Any, kinds: Any, found: list[Any]) -> Any:
    """The tree with a slot for each leaf of these types. The leaves are appended to `found`."""
    if isinstance(tree, kinds):
        found.append(tree)
        return Slot(len(found) - 1)
    return containers.map_leaves(lambda leaf: _emptied(leaf, kinds, found) if isinstance(leaf, kinds) else leaf, tree)


def _rebuilt(skeleton: Any, results: Sequence[Any]) -> Any:
    if type(skeleton) is Slot:  # The usual case, without the cost of a walk.
        return results[skeleton]
    return containers.map_leaves(lambda leaf: results[leaf] if type(leaf) is Slot else leaf, skeleton)
