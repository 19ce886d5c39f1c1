"""Evaluate Python expressions on traced values."""

import ast
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jitgrad.errors import TraceError
from jitgrad.ir.values import variable_of
from jitgrad.tracing import flow, sequences
from jitgrad.tracing.growth import SHORT_LIST
from jitgrad.tracing.joins import usable
from jitgrad.tracing.objects import Super
from jitgrad.tracing.scopes import Scope
from jitgrad.tracing.state import count_step, current
from jitgrad.tracing.streams import Consumer, Stream
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.text import Text, formatted
from jitgrad.tracing.values import Array, Scalar, Traced, concrete
from jitgrad.tracing.wide_integers import WideInteger

OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.LShift: "lshift", ast.RShift: "rshift", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip


def operate(op: ast.AST, *operands: Any, in_place: bool = False) -> Any:
    return FUNCTIONS[getattr(operator, f"__{'i' * in_place}{OPERATORS[type(op)]}__")](*operands)


def negation(value: Any) -> Any:
    return FUNCTIONS[operator.not_](value)


def unsupported(node: ast.AST) -> TraceError:
    words = {"Try": "try", "TryStar": "try", "Yield": "x = yield", "YieldFrom": "x = yield from", "ClassDef": "class"}
    word = words.get(type(node).__name__, type(node).__name__.lower())
    return TraceError(f"`{word}` cannot be compiled.", "Rewrite it with if, for and while, or move it to the caller.")


def stored_names(nodes: Iterable[ast.AST]) -> frozenset[str]:
    """The names that these nodes bind in their own scope."""
    names, elsewhere, pending = set(), set(), list(nodes)
    while pending:
        match node := pending.pop():
            case ast.Name(ctx=ast.Store() | ast.Del()):
                names.add(node.id)
            case ast.FunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.Global() | ast.Nonlocal():
                elsewhere.update(node.names)
            case ast.comprehension():
                pending += [node.iter, *node.ifs]
            case _ if not isinstance(node, ast.Lambda):
                pending += ast.iter_child_nodes(node)
    return frozenset(names - elsewhere)


class Evaluator:
    scope: Scope
    first_parameter: str

    def evaluate(self, node: ast.expr | None) -> Any:
        if node is None:
            return None
        method = getattr(self, f"evaluate_{type(node).__name__}", None)
        if method is None:
            raise unsupported(node)
        return method(node)

    def spread(self, nodes: Sequence[ast.expr]) -> list[Any]:
        values = []
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            values += sequences.items_of(self.evaluate(node.value)) if is_starred else [self.evaluate(node)]  # type: ignore[attr-defined]
        return values

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name():
                _name_after(target.id, value)
                self.scope.store(target.id, value)
            case ast.Subscript():
                sequences.set_item(self.evaluate(target.value), self.evaluate(target.slice), value)
            case ast.Attribute():
                FUNCTIONS[setattr](self.evaluate(target.value), target.attr, value)
            case ast.Tuple() | ast.List():
                self.unpack(target.elts, sequences.items_of(value.as_list() if isinstance(value, Stream) else value))
            case _:
                raise unsupported(target)

    def unpack(self, targets: Sequence[ast.expr], items: list[Any]) -> None:
        for k, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
                end = len(items) - (len(targets) - k - 1)
                items[k:end] = [current.journal.adopt(items[k:end])]
        if len(items) != len(targets):
            raise ValueError(f"expected {len(targets)} values to unpack, got {len(items)}")
        for target, item in zip(targets, items, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def evaluate_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def evaluate_Name(self, node: ast.Name) -> Any:
        return self.scope.load(node.id)

    def evaluate_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def evaluate_Attribute(self, node: ast.Attribute) -> Any:
        return FUNCTIONS[getattr](self.evaluate(node.value), node.attr)

    def evaluate_Subscript(self, node: ast.Subscript) -> Any:
        return sequences.get_item(self.evaluate(node.value), self.evaluate(node.slice))

    def evaluate_Slice(self, node: ast.Slice) -> Any:
        return slice(*map(self.evaluate, (node.lower, node.upper, node.step)))

    def evaluate_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.spread(node.elts))

    def evaluate_List(self, node: ast.List) -> Any:
        return current.journal.adopt(self.spread(node.elts))

    def evaluate_Set(self, node: ast.Set) -> Any:
        return frozenset(concrete(self.spread(node.elts)))

    def evaluate_Dict(self, node: ast.Dict) -> Any:
        entries: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            entries.update({concrete(self.evaluate(key)): self.evaluate(value)} if key else self.evaluate(value))
        return current.journal.adopt(entries)

    def evaluate_JoinedStr(self, node: ast.JoinedStr) -> Any:
        return Text.join([self.evaluate(part) for part in node.values])

    def evaluate_FormattedValue(self, node: ast.FormattedValue) -> Any:
        convert: Any = {ord("r"): repr, ord("s"): str, ord("a"): ascii}.get(node.conversion, lambda value: value)
        return formatted(
            lambda value, spec: format(convert(value), spec or ""), *map(self.evaluate, (node.value, node.format_spec))
        )

    def evaluate_BinOp(self, node: ast.BinOp) -> Any:
        return operate(node.op, self.evaluate(node.left), self.evaluate(node.right))

    def evaluate_UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.evaluate(node.operand)
        return negation(operand) if isinstance(node.op, ast.Not) else operate(node.op, operand)

    def evaluate_IfExp(self, node: ast.IfExp) -> Any:
        arms = (lambda: self.evaluate(node.body)), (lambda: self.evaluate(node.orelse))
        return usable(flow.branch(self.evaluate(node.test), *arms))

    def evaluate_BoolOp(self, node: ast.BoolOp, start: int = 0) -> Any:
        value = self.evaluate(node.values[start])
        if start + 1 == len(node.values):
            return value
        return short_circuit(value, lambda: self.evaluate_BoolOp(node, start + 1), isinstance(node.op, ast.Or))

    def evaluate_Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, k: int) -> Any:
            right = self.evaluate(node.comparators[k])
            outcome = compare(node.ops[k], left, right)
            return outcome if k + 1 == len(node.ops) else short_circuit(outcome, lambda: chain(right, k + 1), False)

        return chain(self.evaluate(node.left), 0)

    def evaluate_Call(self, node: ast.Call) -> Any:
        function = self.evaluate(node.func)
        if (function is any or function is all) and node.args and isinstance(node.args[0], ast.GeneratorExp):
            return self.search(node.args[0], function is any)
        if function is super:
            return Super(*self.spread(node.args or [ast.Name("__class__"), ast.Name(self.first_parameter)]))
        args = self.spread(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            kwargs.update({keyword.arg: self.evaluate(keyword.value)} if keyword.arg else self.evaluate(keyword.value))
        return current.outside.call(function, *args, **kwargs)

    def search(self, node: ast.GeneratorExp, stops_at: bool) -> Any:
        """`any` or `all`, which evaluate no more items than they must."""
        outcome = current.journal.adopt([not stops_at])

        def test() -> Any:
            current.journal.assign(outcome, [flow.truth(self.evaluate(node.elt))])
            return negation(outcome[0]) if stops_at else outcome[0]

        self.comprehend(node.generators, test)
        return outcome[0]

    def evaluate_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        return self.collect(node.generators, lambda: self.evaluate(node.elt))

    evaluate_GeneratorExp = evaluate_ListComp

    def evaluate_DictComp(self, node: ast.DictComp) -> Any:
        pairs = self.collect(node.generators, lambda: (concrete(self.evaluate(node.key)), self.evaluate(node.value)))
        return current.journal.adopt(dict(pairs))

    def collect(self, generators: Sequence[ast.comprehension], element: Callable[[], Any]) -> list[Any]:
        items = current.journal.adopt([])

        def add() -> bool:
            value = element()
            current.journal.touch(items)
            items.append(value)
            return True

        self.comprehend(generators, add)
        return items

    def comprehend(self, generators: Sequence[ast.comprehension], visit: Callable[[], Any]) -> None:
        """Run `visit` for each item, for as long as it says to go on."""
        first, outer = self.evaluate(generators[0].iter), self.scope

        def live(depth: int) -> flow.Live:
            return flow.Live(self.scope.variables, stored_names(g.target for g in generators[:depth]))

        def level(depth: int, tests: Sequence[ast.expr]) -> Any:
            if tests:
                return flow.branch(self.evaluate(tests[0]), lambda: level(depth, tests[1:]), lambda: True, live(depth))
            if depth == len(generators):
                return visit()
            going = current.journal.adopt([True])

            def step(item: Any) -> Any:
                self.assign(generators[depth].target, item)
                current.journal.assign(going, [level(depth + 1, generators[depth].ifs)])
                return going[0]

            each(self.evaluate(generators[depth].iter) if depth else first, step, live(depth), SHORT_LIST)
            return going[0]

        self.scope = Scope(outer, stored_names(generator.target for generator in generators))
        try:
            level(0, ())
        finally:
            self.scope = outer


def _name_after(name: str, value: Any) -> None:
    """Listings show a value under the first of the user's names for it."""
    if name.startswith("_") or not isinstance(value, Array | Scalar):
        return
    if isinstance(value, Array):
        value.cell.state.name = value.cell.state.name or name
    var = (
        None
        if isinstance(value, WideInteger)
        else variable_of(value.cell.state["value"] if isinstance(value, Array) else value.atom)
    )
    if var and var.name in ("", "i"):
        var.name = name


def each(iterable: Any, step: Consumer, live: flow.Live, most_unrolled: int = -1) -> None:
    """Call `step` on the items for as long as it says to go on: in a rolled loop, if there are no Python items."""
    if (method := current.outside.special_method(iterable, "__iter__")) and not isinstance(iterable, Stream):
        iterable = method()
    if isinstance(iterable, Stream):
        with flow.suspended(live):
            return iterable.each(step)
    rolled = sequences.indexed(iterable)
    if rolled and (rolled.span.constant is None or max(rolled.span.constant, 0) > most_unrolled):
        return flow.loop(rolled.span, True, lambda k: step(rolled.item(k)), live)
    going = True
    for item in rolled or current.outside.iterable(iterable):
        count_step()
        going = flow.truth(flow.branch(going, functools.partial(step, usable(item)), lambda: False, live))
        if going is False:
            break


def short_circuit(value: Any, rest: Callable[[], Any], stops_if: bool) -> Any:
    arms = (lambda: value), rest
    return usable(flow.branch(value, *(arms if stops_if else arms[::-1])))


def compare(op: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Is | ast.IsNot):
        if isinstance(left, Traced) and (isinstance(right, bool) or (isinstance(right, Traced) and left is not right)):
            raise TraceError("`is` cannot compare arrays or computed numbers.", "Use == to compare values.")
        return current.outside.are_identical(left, right) == isinstance(op, ast.Is)
    if isinstance(op, ast.In | ast.NotIn):
        found = FUNCTIONS[operator.contains](right, left)
        return found if isinstance(op, ast.In) else negation(found)
    return operate(op, left, right)
