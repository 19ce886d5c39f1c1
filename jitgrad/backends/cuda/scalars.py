"""The scalar functions that source for a GPU calls, and what they mean when Python runs it.

Python runs the host's part, and in Numba's simulator the kernels too. There, every number is a NumPy scalar,
so that division by zero and overflow do as they do in compiled code.
"""

import ast
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.ir.values import REGISTRY
from jitgrad.ops.special import SPECIAL

OUTGROWN = -4  # A status: a buffer needs more room. It is followed by the number of elements, and the slot.
DTYPES = ["bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]

_SAME_NAME = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot fmod copysign floor ceil
    trunc rint erf erfc lgamma erfcx erfinv erfcinv j0 j1 y0 y1"""
FROM_LIBDEVICE = (
    {name: name for name in _SAME_NAME.split()}
    | {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")}
    | {"power": "pow", "gamma": "tgamma", "ndtri": "normcdfinv", "i0": "cyl_bessel_i0", "i1": "cyl_bessel_i1"}
)
_PRIMITIVES = [*FROM_LIBDEVICE, *SPECIAL, "select", "mul0", "absolute", "in_range", "maximum", "minimum"]
_IN_KERNELS = "shifted fail atomic_add atomic_maximum atomic_minimum"


class _Conversion:
    """Serves as a dtype too."""

    def __init__(self, name: str) -> None:
        self.dtype = np.dtype(name)

    def __call__(self, value: Any) -> Any:
        return np.asarray(value).astype(self.dtype)[()]


def _on_scalars(name: str) -> Callable[..., Any]:
    reference = REGISTRY[name].reference
    if name == "in_range":
        return reference
    return lambda *operands: np.asarray(reference(*operands), operands[-1].dtype)[()]


IN_PYTHON: dict[str, Any] = {
    "inf": np.float64("inf"),
    "nan": np.float64("nan"),
    "OUTGROWN": OUTGROWN,
    "range": lambda count: map(np.int64, range(count)),
    "wrap": lambda position, extent: position + extent if position < 0 else position,
    "add_unordered": np.add,
    "min": min,
    "max": max,
    **{name: _Conversion(name) for name in DTYPES},
    **{name: _on_scalars(name) for name in _PRIMITIVES},
}
NAMES = [*IN_PYTHON, *_IN_KERNELS.split()]


class _Literals(ast.NodeTransformer):
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if not isinstance(node.value, int | float):
            return node
        name = f"{type(node.value).__name__} {node.value!r}"  # No variable has such a name.
        self.namespace[name] = np.array(node.value)[()]
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        return node  # The options of a library routine.

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.USub) and isinstance(node.operand, ast.Constant):
            return self.visit_Constant(ast.copy_location(ast.Constant(ast.literal_eval(node)), node))
        return self.generic_visit(node)


def run_in_python(text: str, additions: dict[str, Any]) -> dict[str, Any]:
    """The functions that the source defines, by name."""
    namespace = IN_PYTHON | additions
    exec(compile(_Literals(namespace).visit(ast.parse(text)), "<jitgrad launches>", "exec"), namespace)
    return namespace
