"""How an elementwise primitive is declared, and what all of them share.

Operands have one dtype, and each is a scalar or has the result's shape.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit
from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.poly import Shape, size_of
from jitgrad.ir.values import BOOL, FLOAT, REGISTRY, Atom, Var, constant, value_of
from jitgrad.ops.overflow import may_overflow

Rule = Callable[..., Any]


def common_shape(atoms: Iterable[Atom]) -> Shape:
    return next((atom.shape for atom in atoms if atom.shape), ())


def as_operands(values: Sequence[Any]) -> list[Atom]:
    """Python numbers take the dtype of the operands beside them."""
    dtype = next((value.dtype for value in values if hasattr(value, "dtype")), FLOAT)
    return [value if hasattr(value, "dtype") else constant(value, dtype) for value in values]


def stretched(atom: Atom, shape: Shape) -> Atom:
    return atom if atom.shape or not shape else emit(REGISTRY["index"], atom, shape=shape)


def uniform_value(atom: Atom) -> Atom:
    """The scalar that fills an array, or else the operand itself."""
    node = getattr(atom, "node", None)
    return node.inputs[0] if node and node.op.name == "index" and len(node.inputs) == 1 else atom


def is_value(atom: Atom, number: float) -> bool:
    value = value_of(uniform_value(atom))
    return value is not None and value == number


def _multiply_in_order(change: Atom, factors: Iterable[Any], guarded: bool) -> Atom:
    for factor in factors:
        change = REGISTRY["mul0" if guarded else "multiply"](change, factor)
    return change


class Elementwise(Primitive):
    """A scalar function.

    `partials` has, for each operand, its partial as a function of (*operands, result), or None. Where the partial
    could overflow or underflow although its product with a tangent or cotangent does not, the function returns
    two factors. A tangent is multiplied by them in that order, and a cotangent in the reverse order.
    `code` is a template of Numba source, or a function that expands into other primitives.
    `selects` says that a partial of zero means that the operand was discarded.
    `saturates` says that the partial is zero only towards infinity, where it outweighs any tangent.
    `domain` gives the interval from which each operand's samples are drawn.
    """

    def __init__(
        self,
        name: str,
        reference: Rule,
        code: str | Rule,
        partials: Sequence[Rule | None] = (),
        *,
        domain: Sequence[tuple[float, float]] = ((-2, 2),),
        kinds: str = "f",
        cost: int = 1,
        predicate: bool = False,
        selects: bool = False,
        saturates: bool = False,
        vectorises: bool = True,
        simplify: Rule | None = None,
    ) -> None:
        super().__init__(name)
        self.reference, self.code, self.partials = reference, code, partials
        self.domain, self.kinds, self.cost, self.vectorises = domain, kinds, cost, vectorises
        self.predicate, self.selects, self.saturates, self.simplify = predicate, selects, saturates, simplify

    def __call__(self, *operands: Any, **attrs: Any) -> Atom:
        return emit(self, *as_operands(operands), **attrs)

    @property
    def is_smooth(self) -> bool:
        """Whether its derivative is nothing but a product with its partials."""
        return type(self).scaled is Elementwise.scaled and not self.selects

    def result_dtype(self, inputs: Sequence[Atom], attrs: Attrs) -> np.dtype:
        return BOOL if self.predicate else attrs.get("dtype", inputs[-1].dtype)

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(self.result_dtype(inputs, attrs), common_shape(inputs)),)

    def type_error(self, node: Node) -> str | None:
        if len({atom.dtype for atom in node.inputs[-2:]}) > 1:
            return "the operands differ in dtype"
        shapes = {atom.shape for atom in node.inputs} - {()}
        return None if shapes <= {node.outputs[0].shape} else f"the operands differ in shape: {shapes}"

    def fold(self, inputs: Sequence[Atom], attrs: Attrs) -> Atom | None:
        shape, scalars = common_shape(inputs), [uniform_value(atom) for atom in inputs]
        if any(scalar is not atom for scalar, atom in zip(scalars, inputs, strict=True)):
            return stretched(emit(self, *scalars, **attrs), shape)
        values = [value_of(atom) for atom in inputs]
        if all(value is not None for value in values):
            with np.errstate(all="ignore"):
                return constant(self.reference(*values, **attrs), self.result_dtype(inputs, attrs))
        simpler = self.simplify(*inputs, **attrs) if self.simplify else None
        return None if simpler is None else stretched(simpler, shape)

    def evaluate(self, node: Node, machine: Any) -> Any:
        result = self.reference(*map(machine, node.inputs), **node.attrs)
        return np.asarray(result).astype(node.outputs[0].dtype)[()]

    def differentiable_inputs(self, node: Node) -> Iterable[Atom]:
        return [atom for atom, partial in zip(node.inputs, self.partials, strict=False) if partial]

    def compute_partial_factors(self, node: Node, k: int) -> tuple[Any, ...]:
        partial = self.partials[k](*node.inputs, node.result, **node.attrs)  # type: ignore[misc]
        return partial if isinstance(partial, tuple) else (partial,)

    def detect_saturation(self, node: Node, k: int) -> Atom | None:
        """The condition under which the partial in operand `k` outweighs an infinite derivative of that operand."""
        return REGISTRY["equal"](self.compute_partial_factors(node, k)[-1], 0) if self.saturates else None

    def scaled(self, node: Node, k: int, change: Atom, guarded: bool) -> Atom:
        """`change` times the partial in operand `k`.

        If `guarded`, a zero in `change` gives zero even where the partial is not finite.
        """
        factors = self.compute_partial_factors(node, k)
        if self.selects:
            change, partial = as_operands([change, *factors])
            return REGISTRY["mul0"](partial, change)
        return _multiply_in_order(change, factors, guarded)

    def pulled(self, node: Node, k: int, cotangent: Atom, guarded: bool) -> Atom:
        """The cotangent times the conjugate of that partial."""
        conjugate = REGISTRY["conjugate"]
        if not self.is_smooth:
            return conjugate(self.scaled(node, k, conjugate(cotangent), guarded))
        product = conjugate(
            _multiply_in_order(conjugate(cotangent), self.compute_partial_factors(node, k)[::-1], guarded)
        )
        is_saturated = self.detect_saturation(node, k) if may_overflow(node.inputs[k]) else None
        return product if is_saturated is None else REGISTRY["select"](is_saturated, 0, product)

    def discards(self, k: int) -> bool:
        """Whether a zero in the cotangent of operand `k` may mean that its value was discarded."""
        return self.selects

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        live = [k for k, tangent in enumerate(tangents[: len(self.partials)]) if tangent and self.partials[k]]
        terms = [self.scaled(node, k, tangents[k], True) for k in live]
        return stretched(sum(terms[1:], terms[0]), node.outputs[0].shape) if terms else None

    def element(self, node: Node, read: Callable[..., Atom], position: Sequence[Atom]) -> Atom:
        return self.expanded(*[read(atom, position) for atom in node.inputs], **node.attrs)

    def expanded(self, *operands: Atom, **attrs: Any) -> Atom:
        """In primitives that a lowered program may have."""
        return self(*operands, **attrs) if isinstance(self.code, str) else self.code(*operands, **attrs)

    def source(self, node: Node, emitter: Any) -> str:
        assert isinstance(self.code, str)
        return emitter.scalar_operation(self.code, node)

    def work(self, node: Node) -> Atom:
        return size_of(node.outputs[0].shape) * self.cost

    def samples(self) -> Iterable[tuple[Any, ...]]:
        rng = np.random.default_rng(0)
        kinds = set(self.kinds)
        if self.takes_complex and self.code and self.partials:
            kinds.add("c")
        for dtype in (d for kind in sorted(kinds) for d in SAMPLE_DTYPES[kind]):
            draws: list[Any] = [rng.uniform(*interval, 12) for interval in self.domain]
            if np.dtype(dtype).kind == "c":
                draws = [rng.uniform(-2, 2, 12) + 1j * rng.uniform(-2, 2, 12) for _ in draws]
            yield self, *((x > x.mean() if dtype is bool else x).astype(dtype) for x in draws)


SAMPLE_DTYPES: dict[str, list[Any]] = {
    "f": [np.float64, np.float32],
    "i": [np.int64, np.int32],
    "b": [bool],
    "c": [np.complex128, np.complex64],
}
