"""Execute Python statements on traced values.

`break`, `continue` and `return` set flags, and what follows runs under a branch on those:
$skip (the rest of the block), $break (the loop must end), $return and $value.
"""

import __future__

import ast
import copy
import functools
import importlib
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.errors import Location, TraceError, locate
from jitgrad.ir.builder import located
from jitgrad.ir.poly import Poly
from jitgrad.tracing import flow, sequences
from jitgrad.tracing.arrays import atom_of
from jitgrad.tracing.expressions import Evaluator, each, negation, operate, stored_names, unsupported
from jitgrad.tracing.joins import ANYTHING, UNBOUND, usable
from jitgrad.tracing.liveness import Liveness
from jitgrad.tracing.scopes import FunctionScope, Scope
from jitgrad.tracing.source import Definition
from jitgrad.tracing.state import count_step, current, require
from jitgrad.tracing.streams import Consumer, Stream
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.text import Text, deferred

MAX_DEPTH = 40
_liveness = functools.lru_cache(maxsize=1024)(Liveness)


class Closure:
    """A function whose body is traced when it is called. `default(name)` gives a default argument."""

    def __init__(
        self, node: Definition, scope: Scope | FunctionScope, file: str, default: Callable[[str], Any]
    ) -> None:
        self.node, self.scope, self.file, self.default = node, scope, file, default
        self.__name__ = getattr(node, "name", "<lambda>")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = _signature(self.node)
        try:
            given = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}(): {error}") from None
        given.apply_defaults()
        if current.depth > MAX_DEPTH:
            raise TraceError(
                f"calls are nested more than {MAX_DEPTH} deep; recursion must end after a fixed number of levels.",
                "Write the recursion as a loop.",
            )
        frame = Frame(self, Scope(self.scope, _own_names(self.node)))
        for name, value in given.arguments.items():
            frame.scope.store(name, self.default(name) if value is UNBOUND else current.journal.adopt(value))
        return Stream(frame.run) if _is_generator(self.node) else frame.run()

    def at_run_time(self) -> Text:
        """The function as plain Python would have made it, with copies of the traced values that it reads."""
        node, defaults = copy.deepcopy(self.node), list(_defaults(self.node.args))
        body = node.body if isinstance(node.body, list) else [node.body]
        if any(isinstance(inner, ast.Nonlocal) for statement in body for inner in ast.walk(statement)):
            raise TraceError(
                f"`{self.__name__}` runs outside compiled code, so it cannot use `nonlocal`.", "Return it."
            )
        mentioned = {inner.id for statement in body for inner in ast.walk(statement) if isinstance(inner, ast.Name)}
        free = sorted(mentioned - _own_names(self.node) - {self.__name__})
        captured = {name: value for name in free if (value := self.scope.captured(name)) is not UNBOUND}
        for name, default in _defaults(node.args).items():
            group: Any = node.args.defaults if default in node.args.defaults else node.args.kw_defaults
            group[group.index(default)] = ast.Name(f"${name}", ast.Load())
        captured |= {f"${name}": self.default(name) for name in defaults}
        if isinstance(node, ast.FunctionDef):
            node.decorator_list, node.returns = [], None
        ending = [ast.Return(node)] if isinstance(node, ast.Lambda) else [node, *ast.parse(f"return {node.name}").body]
        module = ast.parse("def maker(): pass")
        maker: Any = module.body[0]
        maker.args.args, maker.body = [ast.arg(name) for name in captured], ending
        code = compile(ast.fix_missing_locations(module), self.file, "exec", __future__.annotations.compiler_flag)
        inner = next(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        return deferred(types.FunctionType(inner, self.scope.function.__globals__), *captured.values())


def _yields(node: ast.AST) -> bool:
    inner = (child for child in ast.iter_child_nodes(node) if not isinstance(child, Definition))
    return isinstance(node, ast.Yield | ast.YieldFrom) or any(map(_yields, inner))


_is_generator = functools.lru_cache(maxsize=1024)(_yields)


@functools.lru_cache(maxsize=1024)
def _own_names(node: Definition) -> frozenset[str]:
    return stored_names(node.body if isinstance(node.body, list) else [node.body]) | set(_signature(node).parameters)


def _defaults(arguments: ast.arguments) -> dict[str, ast.expr]:
    positional = [*arguments.posonlyargs, *arguments.args][::-1]
    pairs = [
        *zip(positional, arguments.defaults[::-1], strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {argument.arg: default for argument, default in pairs if default}


@functools.lru_cache(maxsize=1024)
def _signature(node: Definition) -> inspect.Signature:
    a, P, optional = node.args, inspect.Parameter, _defaults(node.args)
    groups: Any = zip(
        (a.posonlyargs, a.args, [a.vararg], a.kwonlyargs, [a.kwarg]),
        (P.POSITIONAL_ONLY, P.POSITIONAL_OR_KEYWORD, P.VAR_POSITIONAL, P.KEYWORD_ONLY, P.VAR_KEYWORD),
        strict=True,
    )
    return inspect.Signature(
        [
            P(p.arg, kind, default=UNBOUND if p.arg in optional else P.empty)
            for group, kind in groups
            for p in group
            if p
        ]
    )


class Frame(Evaluator):
    def __init__(self, function: Closure, scope: Scope) -> None:
        self.function, self.scope, self.liveness = function, scope, _liveness(function.node)
        self.flags = scope.variables
        self.first_parameter = next(iter(_signature(function.node).parameters), "")

    def run(self, consume: Consumer | None = None) -> Any:
        self.consume, current.depth = consume, current.depth + 1
        try:
            return self.result()
        finally:
            current.depth -= 1

    def result(self) -> Any:
        node = self.function.node
        if isinstance(node, ast.Lambda):
            return self.at(node.body, self.evaluate)
        self.clear_exits()
        self.block(node.body)
        returned, value = self.flags["$return"], self.flags["$value"]
        if value is ANYTHING or value is None or self.consume:
            return None
        with located(Location(self.function.file, node.lineno, node.name)):
            cause = "this function returned a value on some paths, but reached its end on this one."
            require(atom_of(returned), TraceError, lambda: TraceError(cause, "End it with a return statement."))
        return self.at(node, lambda _: usable(value))

    def at(self, node: Any, action: Callable[[Any], Any]) -> Any:
        location = Location(self.function.file, node.lineno, self.function.__name__)
        try:
            with located(location):
                return action(node)
        except Exception as error:
            raise locate(error, location) from error.__cause__

    def set_flags(self, **flags: Any) -> None:
        for name, value in flags.items():
            self.scope.store(f"${name.rstrip('_')}", value)

    def clear_exits(self) -> None:
        self.set_flags(skip=False, break_=False, return_=False, value=ANYTHING)

    def live_after(self, statement: ast.stmt) -> flow.Live:
        return flow.Live(self.flags, self.liveness.after[statement])

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for k, statement in enumerate(statements):
            if self.flags["$skip"] is not False:

                def rest(k: int = k) -> None:
                    self.clear_exits()
                    self.block(statements[k:])

                flow.branch(
                    self.flags["$skip"], lambda: self.set_flags(skip=True), rest, self.live_after(statements[-1])
                )
                return
            self.at(statement, self.execute)

    def execute(self, node: ast.stmt) -> None:
        count_step()
        method = getattr(self, f"execute_{type(node).__name__}", None)
        if method is None:
            raise unsupported(node)
        method(node)

    def execute_Pass(self, node: ast.stmt) -> None:
        pass

    execute_Global = execute_Nonlocal = execute_Pass

    def execute_Expr(self, node: ast.Expr) -> None:
        if isinstance(node.value, ast.Yield):
            self.give(self.evaluate(node.value.value))
        elif isinstance(node.value, ast.YieldFrom):
            each(self.evaluate(node.value.value), self.give, self.live_after(node))
            self.set_flags(skip=self.flags["$return"])
        else:
            self.evaluate(node.value)

    def give(self, item: Any) -> Any:
        assert self.consume
        going = flow.truth(self.consume(item))
        flow.branch(going, lambda: None, lambda: self.set_flags(skip=True, break_=True, return_=True))
        return going

    def execute_Assign(self, node: ast.Assign) -> None:
        if self.liveness.keeps_iterator(node):
            raise TraceError(
                "an iterator that is kept in a variable must be used once, in the next statement.", "Make a list of it."
            )
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def execute_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.evaluate(node.value))

    def execute_AugAssign(self, node: ast.AugAssign) -> None:
        def changed(old: Any) -> Any:
            return operate(node.op, old, self.evaluate(node.value), in_place=True)

        match target := node.target:
            case ast.Name():
                self.assign(target, changed(self.scope.load(target.id)))
            case ast.Subscript():
                container, key = self.evaluate(target.value), self.evaluate(target.slice)
                old = sequences.get_item(container, key)
                new = changed(old)
                if not (new is old and isinstance(container, list | dict)):
                    sequences.set_item(container, key, new)
            case ast.Attribute():
                owner = self.evaluate(target.value)
                old = FUNCTIONS[getattr](owner, target.attr)
                if (new := changed(old)) is not old:
                    FUNCTIONS[setattr](owner, target.attr, new)

    def execute_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.scope.store(target.id, UNBOUND)
            elif isinstance(target, ast.Subscript) and isinstance(
                container := self.evaluate(target.value), list | dict
            ):
                sequences.prepare_change(container)
                del container[self.evaluate(target.slice)]
            else:
                raise unsupported(node)

    def execute_Return(self, node: ast.Return) -> None:
        self.set_flags(value=self.evaluate(node.value), skip=True, break_=True, return_=True)

    def execute_Break(self, node: ast.Break) -> None:
        self.set_flags(skip=True, break_=True)

    def execute_Continue(self, node: ast.Continue) -> None:
        self.set_flags(skip=True)

    def execute_If(self, node: ast.If) -> None:
        arms = (lambda: self.block(node.body)), (lambda: self.block(node.orelse))
        flow.branch(self.evaluate(node.test), *arms, self.live_after(node))

    def iteration(self, body: Sequence[ast.stmt]) -> Any:
        """Run a loop's body, and say whether the loop may go on."""
        self.clear_exits()
        self.block(body)
        self.set_flags(skip=False)
        return negation(self.flags["$break"])

    def execute_For(self, node: ast.For) -> None:
        def step(item: Any) -> Any:
            self.assign(node.target, item)
            return self.iteration(node.body)

        each(self.evaluate(node.iter), step, flow.Live(self.flags, self.liveness.at_top[node]))
        self.leave_loop(node)

    def execute_While(self, node: ast.While) -> None:
        def test() -> Any:
            return flow.truth(self.evaluate(node.test))

        def step(_: Poly) -> Any:
            return flow.branch(self.iteration(node.body), test, lambda: False)

        flow.loop(None, test(), step, flow.Live(self.flags, self.liveness.at_top[node]))
        endless = isinstance(node.test, ast.Constant) and node.test.value
        if endless and not _breaks(node.body) and self.flags["$return"] is not False:
            self.set_flags(return_=True)
        self.leave_loop(node)

    def leave_loop(self, node: ast.For | ast.While) -> None:
        broke = self.flags["$break"]
        self.set_flags(skip=self.flags["$return"], break_=self.flags["$return"])
        if node.orelse:
            flow.branch(broke, lambda: None, lambda: self.block(node.orelse), self.live_after(node))

    def execute_Raise(self, node: ast.Raise) -> None:
        error = self.evaluate(node.exc)
        if isinstance(error, type):
            error = current.outside.call(error)
        if not isinstance(error, Text):
            raise TraceError("only a newly made exception can be raised.", 'Write `raise ValueError("...")`.')
        raise flow.Raised(type(error.make(*[0] * len(error.atoms))), error.make, error.atoms)

    def execute_Assert(self, node: ast.Assert) -> None:
        def fail() -> None:
            error = deferred(AssertionError, *[self.evaluate(node.msg)] * bool(node.msg))
            raise flow.Raised(AssertionError, error.make, error.atoms)

        if __debug__:
            flow.branch(self.evaluate(node.test), lambda: None, fail)

    def execute_With(self, node: ast.With) -> None:
        for item in node.items:
            if self.evaluate(item.context_expr) is not NO_EFFECT or item.optional_vars:
                raise TraceError("`with` is supported only for np.errstate.", "Move it to the caller.")
        self.block(node.body)

    def execute_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            module, top = importlib.import_module(alias.name), alias.name.partition(".")[0]
            self.scope.store(alias.asname or top, module if alias.asname else importlib.import_module(top))

    def execute_ImportFrom(self, node: ast.ImportFrom) -> None:
        name = "." * node.level + (node.module or "")
        module = importlib.import_module(name, self.scope.load("__package__") if node.level else None)
        for alias in node.names:
            if not hasattr(module, alias.name):
                importlib.import_module(f"{module.__name__}.{alias.name}")
            self.scope.store(alias.asname or alias.name, current.outside.attribute(module, alias.name))

    def evaluate_Lambda(self, node: Definition) -> Closure:
        defaults = {name: self.evaluate(default) for name, default in _defaults(node.args).items()}
        return Closure(node, self.scope, self.function.file, defaults.__getitem__)

    def execute_FunctionDef(self, node: ast.FunctionDef) -> None:
        function: Any = self.evaluate_Lambda(node)
        for decorator in reversed(node.decorator_list):
            function = current.outside.call(self.evaluate(decorator), function)
        self.scope.store(node.name, function)


NO_EFFECT = object()  # A context manager that compiled code can ignore.


def _breaks(statements: Sequence[ast.AST]) -> bool:
    """Whether a `break` among the statements belongs to the loop that they are the body of."""
    return any(
        isinstance(node, ast.Break)
        or _breaks(node.orelse if isinstance(node, ast.For | ast.While) else list(ast.iter_child_nodes(node)))
        for node in statements
    )
