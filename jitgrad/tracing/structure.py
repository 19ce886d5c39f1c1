"""The containers of a nested value, apart from the numbers in it. A structure outlives the trace that made it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitgrad.ir.values import Atom
from jitgrad.tracing import trees
from jitgrad.tracing.arrays import Rows, as_operand, has_runs
from jitgrad.tracing.joins import usable
from jitgrad.tracing.sequences import items_of
from jitgrad.tracing.state import current
from jitgrad.tracing.values import NUMBERS, Array, Traced, scalar


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, (Traced, *NUMBERS))


def like(leaf: Any, atom: Atom, weak: bool = False) -> Any:
    """The operand as an array if it has axes or the leaf is an array, and otherwise as a scalar."""
    return Array.new(atom) if atom.shape or isinstance(leaf, Array) else scalar(atom, weak)


@dataclass(frozen=True)
class Structure:
    """`kind` is a container's type, "number", or "static" for anything else, which `keys` then holds."""

    kind: Any
    keys: Any = ()
    children: Sequence[Structure] = ()

    def build(self, leaves: Iterable[Any]) -> Any:
        remaining = iter(leaves)
        if isinstance(self.kind, str):
            return next(remaining) if self.kind == "number" else self.keys
        items = [child.build(remaining) for child in self.children]
        if self.kind is Rows:
            weak, row_type = self.keys
            return Rows(items[0], weak and items[0].ndim == 1 + bool(row_type), (), row_type)
        if issubclass(self.kind, list | tuple):
            return current.journal.adopt(items if self.kind is list else tuple.__new__(self.kind, items))
        if issubclass(self.kind, dict):
            return current.journal.adopt(trees.dict_like(self.kind, zip(self.keys, items, strict=True)))
        return trees.own_object(self.kind, dict(zip(self.keys, items, strict=True)))

    @property
    def size(self) -> int:
        return (self.kind == "number") + sum(child.size for child in self.children)

    def statics(self) -> list[Any]:
        return [self.keys] if self.kind == "static" else [item for child in self.children for item in child.statics()]

    def labelled(self, leaves: Iterator[Any], path: str = "") -> Iterator[tuple[str, Any]]:
        """Each number and static item, with the way to it, such as `['w'][0]`."""
        if isinstance(self.kind, str):
            yield path, self.build(leaves)
        elif self.kind is Rows:
            yield path, next(leaves)
        else:
            is_indexed = issubclass(self.kind, list | tuple | dict) and not hasattr(self.kind, "_fields")
            for key, child in zip(getattr(self.kind, "_fields", self.keys), self.children, strict=True):
                yield from child.labelled(leaves, f"{path}[{key!r}]" if is_indexed else f"{path}.{key}")

    def match(self, tree: Any, what: str, is_prefix: bool = False) -> Iterator[Any]:
        """What another tree has in the place of each number. None, or any leaf of a prefix, stands for a whole part."""
        tree = usable(tree)
        if self.kind == "static":
            return
        if tree is None or (is_prefix and is_numeric(tree)):
            yield from [tree] * self.size
        elif self.kind == "number" and not is_prefix:
            yield as_operand(tree)
        elif [child.kind for child in self.children] == [Rows]:
            yield tree if is_prefix else as_operand(tree)
        else:
            items = items_of(tree) if isinstance(tree, list | tuple | Array) and not is_prefix else tree
            keys, items = _contents(items) or ((), ())
            found = dict(zip(keys, items, strict=True))
            if self.kind == "number" or found.keys() != set(self.keys):
                raise TypeError(f"{what} must have the structure of the values that it goes with")
            for key, child in zip(self.keys, self.children, strict=True):
                yield from child.match(found[key], what, is_prefix)


def _contents(tree: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    if isinstance(tree, list | tuple):
        return range(len(tree)), tree
    state = tree if isinstance(tree, dict) else trees.state_of(tree)
    return None if state is None else (list(state), list(state.values()))


def flatten(
    tree: Any, keep_runs: bool = True, is_leaf: Callable[[Any], bool] = is_numeric
) -> tuple[list[Any], Structure]:
    """The numbers and arrays in a tree. If `keep_runs`, a list that is held as one array stays one."""
    leaves: list[Any] = []

    def visit(part: Any) -> Structure:
        part = usable(part)
        if isinstance(part, Rows):
            return Structure(Rows, (part.weak, part.row_type), [visit(part.array)])
        if isinstance(part, list | tuple) and has_runs(part) and not (keep_runs and len(part) == 1):
            part = type(part)(items_of(part))
        if contents := _contents(part):
            return Structure(part.__class__, contents[0], list(map(visit, contents[1])))
        if not is_leaf(part):
            return Structure("static", part)
        leaves.append(part)
        return Structure("number")

    return leaves, visit(tree)
