"""What can be told statically about the values of a function that is to be differentiated."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from functools import cached_property

from jitgrad.autodiff.activity import active_variables, find_varied_variables
from jitgrad.ir.dataflow import reachable, region_flows, tests_of
from jitgrad.ir.nodes import Block, Node, walk
from jitgrad.ir.values import Atom, Var, value_of, variables_in
from jitgrad.ops import arithmetic as op, transcendental
from jitgrad.ops.elementwise import is_value, uniform_value
from jitgrad.ops.indexing import INDEX
from jitgrad.ops.reductions import reduce_max, reduce_sum
from jitgrad.ops.rules import WITH_RULE

MAX_SEARCHED_OPERANDS = 32
ARITHMETIC = (op.add, op.subtract, op.negative, op.multiply, op.divide, op.convert)
LENGTHS = (op.absolute, transcendental.sqrt, transcendental.norm_root, transcendental.hypot)


class ValueAnalysis:
    """Facts about the values of `block`, whose first `result_count` results are differentiated in `inputs`."""

    def __init__(self, block: Block, inputs: Sequence[Var], result_count: int) -> None:
        self.nodes = list(walk(block.nodes))
        self.definitions = {output: node for node in self.nodes for output in node.outputs}
        self.varied = find_varied_variables(block.nodes, inputs)
        self.active = active_variables(block.nodes, inputs, block.results[:result_count])
        self.steering = self.find_steering_variables()

    def get_definition(self, atom: Atom) -> Node | None:
        return self.definitions.get(atom) if isinstance(atom, Var) else None

    def is_varied(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self.varied

    def find_steering_variables(self) -> set[Var]:
        """Return the variables without derivatives, such as conditions and indices, that active values depend on."""
        sources: dict[Var, set[Var]] = defaultdict(set)
        for node in self.nodes:
            for var, operands in region_flows(node) if node.blocks else ((out, node.free) for out in node.outputs):
                if node.op is not WITH_RULE:
                    operands = [*operands, *(tests_of(node) if node.blocks else ())]
                    sources[var] |= variables_in(operands) - self.varied
        return reachable(self.active, sources) - self.active

    def is_relevant(self, node: Node) -> bool:
        """Return whether `node` is an operation of the user's that a derivative depends on."""
        is_forward = node.location is not None and node.location.stage == "forward"
        is_used = any(output in self.active or output in self.steering for output in node.outputs)
        return is_forward and is_used and not node.blocks and any(map(self.is_varied, node.inputs))

    def strip_scaling(self, atom: Atom) -> Atom:
        """Return the value that `atom` is a multiple or a view of."""
        while node := self.get_definition(atom):
            varied = list(filter(self.is_varied, node.inputs))
            is_view = node.op is INDEX and bool(atom.shape)
            is_scaled = node.op in (op.negative, op.multiply, op.convert) or node.op is op.divide
            if len(varied) != 1 or not (is_view or is_scaled):
                break
            atom = varied[0]
        return uniform_value(atom)

    def get_tie_key(self, *operands: Atom) -> Hashable:
        """Return a key that is the same for `a < b`, `maximum(a, b)` and `abs(a - b)`."""
        sides = [self.strip_scaling(operand) for operand in operands if not is_value(operand, 0)]
        if len(sides) == 1 and (node := self.get_definition(sides[0])) and node.op is op.subtract:
            return self.get_tie_key(*node.inputs)
        return frozenset(sides)

    def is_sum_of_squares(self, atom: Atom) -> bool:
        if (node := self.get_definition(atom)) is None:
            return False
        if node.op is op.multiply:
            a, b = node.inputs
            return a == b or any(self.is_sum_of_squares(x) and not self.is_varied(y) for x, y in ((a, b), (b, a)))
        if node.op is op.add:
            return all(map(self.is_sum_of_squares, node.inputs))
        if node.op is op.integer_power:
            return node.attrs["exponent"] > 0 and node.attrs["exponent"] % 2 == 0
        return node.op in (reduce_sum, op.divide, INDEX) and self.is_sum_of_squares(node.inputs[0])

    def is_magnitude(self, atom: Atom) -> bool:
        node = self.get_definition(atom)
        if node and node.op in (INDEX, reduce_sum, reduce_max, op.convert, op.divide):
            return self.is_magnitude(node.inputs[0])
        return (node is not None and node.op in LENGTHS) or self.is_sum_of_squares(atom)

    def is_positive(self, atom: Atom) -> bool:
        node = self.get_definition(atom)
        if node is None or node.op is transcendental.exp:
            return node is not None or (value_of(atom) or 0) > 0
        if node.op is op.maximum:
            return any(map(self.is_positive, node.inputs))
        pairs = (node.inputs, node.inputs[::-1]) if node.op is op.add else ()
        return any(self.is_positive(a) and (self.is_positive(b) or self.is_magnitude(b)) for a, b in pairs)

    def split_threshold(self, node: Node) -> tuple[Atom, Atom] | None:
        """Return the varied operand of `node` and its threshold, which is constant or a relative tolerance."""
        for value, threshold in (node.inputs, node.inputs[::-1]):
            scaling = self.get_definition(threshold)
            is_relative = (
                scaling and scaling.op in (op.multiply, op.add) and not all(map(self.is_varied, scaling.inputs))
            )
            if self.is_varied(value) and (not self.is_varied(threshold) or (is_relative and self.is_magnitude(value))):
                return value, threshold
        return None

    def find_operands(self, atom: Atom, through: Container[object] | None = None) -> list[Atom]:
        """Return `atom` and its nearest varied operands, following only the primitives in `through` if given."""
        operands = [atom]
        for operand in operands:
            node = self.get_definition(operand)
            if node and not node.blocks and (through is None or node.op in through):
                if len(operands) < MAX_SEARCHED_OPERANDS:
                    operands += [x for x in node.inputs if self.is_varied(x) and x not in operands]
        return operands

    @cached_property
    def thresholded(self) -> set[Atom]:
        """The values that a comparison with a finite, nonzero constant depends on through plain arithmetic or `abs`."""
        return {
            operand
            for node in self.nodes
            if node.op in (op.less, op.less_equal)
            for x, threshold in (node.inputs, node.inputs[::-1])
            if 0 < abs(value_of(threshold) or 0) < math.inf
            for operand in self.find_operands(x, (*ARITHMETIC, op.absolute, op.integer_power))
        }

    def find_terms(self, atom: Atom) -> list[Node]:
        """Return the definitions of the varied values that `atom` combines by plain arithmetic."""
        definitions = map(self.get_definition, self.find_operands(atom, ARITHMETIC))
        return [node for node in definitions if node and node.op not in ARITHMETIC and self.is_varied(node.outputs[0])]
