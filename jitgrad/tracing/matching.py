"""Spell `match` statements with `if`. One with a class or mapping pattern is left, to be refused if it is reached."""

import ast
from typing import Any

_SIMPLE = (ast.MatchValue, ast.MatchSingleton, ast.MatchOr, ast.MatchAs, ast.MatchSequence)


class MatchAsIf(ast.NodeTransformer):
    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        parts = [part for case in node.cases for part in ast.walk(case.pattern) if isinstance(part, ast.pattern)]
        if not all(isinstance(part, _SIMPLE) for part in parts):
            return node
        name = f"subject {node.lineno}"
        rest: list[ast.stmt] = []
        for case in reversed(node.cases):
            test = _all(_test(case.pattern, ast.Name(name, ast.Load())), *filter(None, [case.guard]))
            rest = [ast.copy_location(ast.If(test, case.body, rest), case.pattern)]
        keep = ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], node.subject), node)
        return list(map(ast.fix_missing_locations, [keep, *rest]))


def _all(*tests: ast.expr) -> ast.expr:
    return ast.BoolOp(ast.And(), [*tests, ast.Constant(True)])


def _test(pattern: Any, subject: ast.expr) -> ast.expr:
    if isinstance(pattern, ast.MatchValue):
        return ast.Compare(subject, [ast.Eq()], [pattern.value])
    if isinstance(pattern, ast.MatchSingleton):
        return ast.Compare(subject, [ast.Is()], [ast.Constant(pattern.value)])
    if isinstance(pattern, ast.MatchOr):
        return ast.BoolOp(ast.Or(), [_test(option, subject) for option in pattern.patterns])
    if isinstance(pattern, ast.MatchSequence):
        fits = ast.parse(f"isinstance(x, (list, tuple, range)) and len(x) == {len(pattern.patterns)}", mode="eval").body
        for call in (part for part in ast.walk(fits) if isinstance(part, ast.Call)):
            call.args[0] = subject
        items = (ast.Subscript(subject, ast.Constant(k), ast.Load()) for k in range(len(pattern.patterns)))
        return _all(fits, *map(_test, pattern.patterns, items, strict=False))
    tests = [_test(pattern.pattern, subject)] if pattern.pattern else []
    if pattern.name:  # A list that is not empty is true, whatever the value.
        tests.append(ast.List([ast.NamedExpr(ast.Name(pattern.name, ast.Store()), subject)], ast.Load()))
    return _all(*tests, ast.Constant(True))
