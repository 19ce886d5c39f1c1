"""Which local variables may be read again, after each statement and at the top of each loop."""

import ast
from collections.abc import Iterable, Sequence
from itertools import pairwise

Names = frozenset[str]


def _names(nodes: Iterable[ast.AST | None], context: type[ast.expr_context]) -> Names:
    found = (child for node in nodes if node for child in ast.walk(node))
    return frozenset(child.id for child in found if isinstance(child, ast.Name) and isinstance(child.ctx, context))


def _stored(targets: Iterable[ast.expr]) -> Names:
    return _names((t for t in targets if isinstance(t, ast.Name | ast.Tuple | ast.List)), ast.Store)


class Liveness:
    def __init__(self, function: ast.FunctionDef | ast.Lambda) -> None:
        body = function.body if isinstance(function.body, list) else []
        inner = [n for s in body for n in ast.walk(s) if isinstance(n, ast.FunctionDef | ast.Lambda)]
        self.captured = _names(inner, ast.expr_context)  # A nested function may read these at any time.
        self.after: dict[ast.stmt, Names] = {}
        self.following: dict[ast.stmt, ast.stmt] = {}
        self.at_top: dict[ast.stmt, Names] = {}
        self.block(body, self.captured, frozenset())

    def keeps_iterator(self, node: ast.Assign) -> bool:
        """Whether it could be seen that the tracer makes an iterator's items at once, and can repeat them."""
        function = getattr(getattr(node.value, "func", None), "id", "")
        is_lazy = isinstance(node.value, ast.GeneratorExp) or function in ("zip", "map", "enumerate", "reversed")
        names = _stored(target for target in node.targets if isinstance(target, ast.Name))
        if not is_lazy or not names & self.after[node]:
            return False
        user = self.following.get(node)
        head = user.iter if isinstance(user, ast.For) else user
        if user is None or head is None or isinstance(user, ast.While) or names & self.after[user]:
            return True
        uses = [[n for n in ast.walk(part) if isinstance(n, ast.Name) and n.id in names] for part in (head, user)]
        return not len(uses[0]) == len(uses[1]) == 1

    def block(self, statements: Sequence[ast.stmt], live: Names, on_exit: Names) -> Names:
        """`on_exit` is what a `break` or `continue` leads to."""
        exits = any(isinstance(n, ast.Break | ast.Continue) for s in statements for n in ast.walk(s))
        self.following.update(pairwise(statements))
        for statement in reversed(statements):
            self.after[statement] = live | on_exit if exits else live
            live = self.statement(statement, live, on_exit) | self.captured
        return live

    def statement(self, node: ast.stmt, live: Names, on_exit: Names) -> Names:
        match node:
            case ast.If():
                arms = self.block(node.body, live, on_exit) | self.block(node.orelse, live, on_exit)
                return arms | _names([node.test], ast.Load)
            case ast.For() | ast.While():
                target, test = ([node.target], None) if isinstance(node, ast.For) else ([], node.test)
                top = live | self.block(node.orelse, live, on_exit) | _names([test, *target], ast.Load)
                while (more := top | (self.block(node.body, top, top) - _stored(target))) != top:
                    top = more
                self.at_top[node] = top
                return top | _names([getattr(node, "iter", None)], ast.Load)
            case ast.With():
                return self.block(node.body, live, on_exit) | _names(node.items, ast.Load)
            case ast.Break() | ast.Continue():
                return on_exit
            case ast.Return() | ast.Raise():
                return _names([node], ast.Load)
            case ast.Assign():
                return (live - _stored(node.targets)) | _names([node], ast.Load)
        return live | _names([node], ast.expr_context)
