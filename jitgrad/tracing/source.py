"""Find a function's syntax tree, and make sure that it is the code that is running."""

import ast
import copy
import dis
import functools
import inspect
import itertools
import linecache
import warnings
from annotationlib import Format
from collections.abc import Iterator
from types import CodeType
from typing import Any

from jitgrad.tracing.matching import MatchAsIf

Definition = ast.FunctionDef | ast.Lambda
# Instructions that depend on how the enclosing text was split up for compiling, as in a notebook.
_INCIDENTAL = {"PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "CACHE", "NOT_TAKEN"}


@functools.lru_cache(maxsize=32)
def _parse(text: str, filename: str) -> tuple[list[Definition], list[CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            module = compile(tree, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError, ValueError:
        return [], []
    return [node for node in ast.walk(tree) if isinstance(node, Definition)], list(_nested(module))


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _fingerprint(code: CodeType, ignored_lines: set[int]) -> list[Any]:
    steps: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for step in dis.get_instructions(code):
        line = step.positions.lineno if step.positions else None
        if step.opname in _INCIDENTAL or (ignored_lines and (line in ignored_lines or line is None)):
            continue
        if step.opcode in dis.hasjrel:
            steps += [] if ignored_lines else [step.opname]
        elif isinstance(step.argval, CodeType):
            steps.append(_fingerprint(step.argval, ignored_lines))
        else:
            value = sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else repr(step.argval)
            steps.append((step.opname.replace("METHOD", "ATTR"), value, step.positions))
    return steps


def _contains(node: Definition, code: CodeType) -> bool:
    """Whether a lambda's body is the one that the code was compiled from."""
    spans = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]
    body = node.body
    if isinstance(body, list) or not spans:
        return True
    return all((body.lineno, body.col_offset) <= span <= (body.end_lineno, body.end_col_offset) for span in spans)


def _with_private_names(node: Definition, code: CodeType) -> Definition:
    """Within a class `C`, Python reads `self.__x` as `self._C__x`."""
    path = code.co_qualname.split(".")
    classes = [name.lstrip("_") for name, after in itertools.pairwise(path) if "<" not in name and after != "<locals>"]
    for inner in ast.walk(node) if classes and classes[-1] else ():
        if isinstance(inner, ast.Attribute) and inner.attr.startswith("__") and not inner.attr.endswith("__"):
            inner.attr = f"_{classes[-1]}{inner.attr}"
    return node


def carry_definition(function: Any) -> None:
    """It then goes along when the function is pickled by value."""
    function._jitgrad_source = function.__code__, definition_of(function)


def definition_of(function: Any) -> Definition | None:
    """None if there is no source, or if it has been edited since it was imported."""
    code = function.__code__
    carried_for, carried = getattr(function, "_jitgrad_source", (None, None))
    if carried_for is code:
        return carried
    if found := _find(code, "".join(linecache.getlines(code.co_filename, function.__globals__))):
        return found
    try:  # This reads the file again, and knows what was typed at a prompt or given with -c.
        return _find(code, "".join(inspect.findsource(function)[0]))
    except OSError:
        return None


@functools.lru_cache(maxsize=1024)
def _find(code: CodeType, text: str) -> Definition | None:
    definitions, compiled = _parse(text, code.co_filename)
    rewritten = any(name.startswith("@py") for inner in (code, *_nested(code)) for name in inner.co_names)
    for node in reversed(definitions):  # Inner lambdas first.
        first_line = min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        if (getattr(node, "name", "<lambda>"), first_line) == (code.co_name, code.co_firstlineno) and _contains(
            node, code
        ):
            # pytest rewrites the code of assert statements.
            asserts = [n for n in ast.walk(node) if isinstance(n, ast.Assert) and rewritten]
            lines = {line for n in asserts for line in range(n.lineno, (n.end_lineno or n.lineno) + 1)}
            expected = _fingerprint(code, lines)
            if any(c.co_firstlineno == first_line and _fingerprint(c, lines) == expected for c in compiled):
                return _with_private_names(MatchAsIf().visit(copy.deepcopy(node)), code)
    return None


def signature_of(function: Any, follow_wrapped: bool = True) -> inspect.Signature:
    """Annotations are not evaluated, since they may name what only a type checker imports."""
    return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
