"""Python's own constructs mean what they do in Python, wherever the function was defined."""

import collections
import dataclasses
import enum
import functools
import importlib.util
import math
import operator
import subprocess
import sys
import types
from typing import NamedTuple

import numba
import numpy as np
import pytest
from checks import Cases, assert_same, check_both, check_right_or_refused, check_value, defined, sample
from numba.extending import register_jitable

import jitgrad

program, valued, doubtful = Cases(), Cases(), Cases()


class Point(NamedTuple):
    x: float
    y: float = 2.0

    def norm(self):
        return math.hypot(self.x, self.y)


@dataclasses.dataclass
class Spring:
    stiffness: float
    rest: float = 0.25

    def energy(self, length):
        return 0.5 * self.stiffness * (length - self.rest) ** 2

    @property
    def period(self):
        return 1 / (2 + self.stiffness)

    @staticmethod
    def mean(a, b):
        return (a + b) / 2

    @classmethod
    def unit(cls):
        return cls(1.0)


class Tally:
    def __init__(self):
        self.total = 0.0
        self.__count = 0

    def add(self, value):
        self.total += value * value
        self.__count += 1

    def __call__(self):
        return self.total / self.__count


class DoubleTally(Tally):
    def add(self, value):
        super().add(2 * value)


class Dual:
    def __init__(self, value):
        self.value = value

    def __mul__(self, other):
        return Dual(self.value * other.value)

    def __rmul__(self, factor):
        return Dual(factor * self.value)


class Mode(enum.Enum):
    SOFT = 2
    HARD = 3


@numba.njit(fastmath=True)
def compiled_helper(x, scale=2.0):
    total = 0.0
    for i in numba.prange(x.shape[0]):
        total += scale * x[i] ** 3
    return total


@register_jitable
def jitable_helper(x):
    return compiled_helper(x) * x[0]


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@doubled
def decorated_helper(x, /, shift=1.0, *more, power=2, **named):
    return np.sum((x + shift) ** power) + sum(more) + sum(named.values())


@program
def numba_helpers(x):
    return jitable_helper(x) + compiled_helper(x, scale=x[1])


@program
def every_kind_of_parameter(x):
    return decorated_helper(x) + decorated_helper(x, *x[:3], **{"power": 3, "other": x[0]})


@program
def unpacking(x):
    first, *middle, last = x[:3]
    (a, b), [c] = (first, last), middle
    a = b = a * b * c
    return a + b


@program
def closures_and_nonlocal(x):
    total = 0.0

    def add(value, weight=x[0]):
        nonlocal total
        total += weight * value * scale

    scale = 2.0
    for value in x:
        add(value)
        scale = scale * 0.9
    return total


@program
def functions_as_values(x):
    steps = [np.sin, lambda y: y * y, functools.partial(operator.mul, x[0])]
    for step in steps:
        x = step(x)
    return functools.reduce(operator.add, map(math.exp, x[:3]))


@program
def named_tuple_made_inside(x):
    point = Point(x[0])._replace(y=x[1])
    return point.norm() + point[0] * Point(*x[:2]).y


@program
def dataclass_made_inside(x):
    spring = Spring(x[0])
    spring.rest += x[1]
    return spring.energy(x[2]) + spring.period + Spring.mean(x[0], Spring.unit().rest)


@program
def dataclass_replaced(x):
    return dataclasses.replace(Spring(x[0]), rest=x[1]).energy(x[2])


@program
def object_changed_in_a_loop(x):
    tally = Tally()
    for value in x:
        tally.add(value)
    return tally()


@program
def inherited_methods(x):
    tally = DoubleTally()
    tally.add(x[0])
    return tally.total


@program
def overloaded_operators(x):
    return (2.0 * Dual(x[0]) * Dual(x[1])).value


@program
def enums_and_strings(x, mode=Mode.HARD, name="l2"):
    power = mode.value if mode is Mode.HARD else 1
    return np.sum(x**power) if name.upper() in ("L1", "L2") else 0.0


@program
def dicts(x):
    terms = {name: x[k] for k, name in enumerate("abc")}
    terms.update(d=terms.pop("a") * terms.get("z", 2.0))
    return sum(value * len(name) for name, value in sorted(terms.items())) * ("d" in terms)


@program
def list_methods(x):
    items = [x[0]] * 2 + [x[1]]
    items.insert(0, x[2])
    items += [items.pop() * items[0]]
    del items[1]
    return items[::-1][0] * max(items) + min(*items)


@program
def walrus_and_annotations(x):
    total: float = 0.0
    if (size := np.sum(x * x)) > 0.1:
        total = size**2
    return total


@program
def imports_and_errstate(x):
    from math import cos as cosine

    import numpy as xp

    with xp.errstate(all="ignore"):
        return xp.sum(x) * cosine(x[0])


@program
def questions_about_types(x):
    assert isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype == np.float64
    assert isinstance(x[0], float) and isinstance(len(x), int) and not isinstance(x, (list, tuple))
    assert hasattr(x, "shape") and np.isscalar(x[0]) and callable(np.sin) and type(x) is np.ndarray
    return x[0] * x.size


@program
def ｕnicode_names(x):
    α, Δt = x[0], 0.1
    return α * α * Δt


@program
def names_that_generated_code_might_use(x):
    kernel, results, np_, range_, v1, i, float64 = x[0], x[1], x[2], 2.0, 3.0, 4.0, x * 2
    for args in x:
        kernel = kernel * args + results
    return kernel * np_ * range_ * v1 * i + float64[0]


@program.each
@pytest.mark.parametrize("length", [3, 10])
def test_program(f, length):
    check_both(f, sample(length))


def test_names_do_not_clash_in_compiled_code():
    check_both(names_that_generated_code_might_use, sample(10), compiled=True)


def test_keys_strings_and_names_stay_text(capsys):
    texts = ["'] + 1 / 0 #", '"""\nraise SystemExit', "{0}\\", "c0", "größe", "²", "fuel", "exp", "for"]

    def f(table, **named):
        print(*table)
        assert table["c0"][0] < 5, "'); raise SystemExit #"
        return {key: np.exp(table[key]) * named[key] for key in table}

    table, named = {text: sample(10, seed=k) for k, text in enumerate(texts)}, dict.fromkeys(texts, 2.0)
    jitted = jitgrad.jit(f)
    assert list(result := jitted(table, **named)) == texts and capsys.readouterr().out == " ".join(texts) + "\n"
    assert_same(result, f(table, **named))
    with pytest.raises(AssertionError, match="raise SystemExit"):
        jitted(table | {"c0": np.full(10, 9.0)}, **named)


@valued
def division_rounds_down(x, k):
    return k // 4, k % 4, k // -4, k % -4, 100 // k, 100 % k, divmod(x, 2.0), x // -0.7, x % -0.7, k / 2


@valued
def conversions(x, k):
    return int(x), float(k), bool(x), round(x), round(x * 0 + 2.5), math.floor(x), math.ceil(x), abs(k), -k


@valued
def powers(x, k):
    return k**2, x**2, x**-1, 2.0**k, k**-1, abs(x) ** 0.5, pow(x, 3)


@valued
def booleans_are_numbers(x, k):
    return (x > 0) + (k > 0), (x < 0) * 2.5, -(k < 0), (x < 0) & (k < 0), not k, sum([x > 0, k > 0, True])


@valued
def and_or_give_an_operand(x, k):
    return x and 2.0, x * 0 or 3.0, k and k + 1, (k - k) or 5


@valued
def bit_operations(x, k):
    return k & 5, k | 3, k ^ 9, ~k, k << 2, k >> 1


@valued
def membership(x, k):
    return k in (13, 14), k not in [1, -13], k in range(20), x in (2.75,), (k, 1) == (13, 1)


@valued.each
@pytest.mark.parametrize("args", [(2.75, 13), (-3.5, -13)])
def test_python_numbers(f, args):
    check_value(f, *args)


@pytest.mark.parametrize("f", [division_rounds_down, conversions])
def test_python_numbers_compiled(f):
    check_value(f, -3.5, -13, compiled=True)


def test_floats_act_as_float64():
    f = jitgrad.jit(lambda a, b: (a / b, math.log(-a), 1.0 / 0.0))
    assert_same(f(1.0, 0.0), (np.inf, np.nan, np.inf))


@doubtful
def generator_is_lazy(x):
    squares = (value * value for value in x)
    x[0] = 5.0
    return sum(squares)


@doubtful
def generator_is_spent(x):
    squares = (value * value for value in x)
    return sum(squares), sum(squares) * 1.0


@doubtful
def generator_stops_early(x):
    return any(x[i] < x[i + 1] for i in range(len(x)))


@doubtful
def zip_is_spent(x):
    pairs, total = zip(x, x, strict=True), 0.0
    for _ in range(12):
        for a, b in pairs:
            total += a * b
    return total


@doubtful
def map_is_spent(x):
    sines = map(math.sin, [x[0], x[1]])
    return sum(sines), sum(sines) * 1.0


@doubtful
def closures_bind_late(x):
    return [scale(x) for scale in [lambda y: y * k for k in range(3)]]  # noqa: B023


@doubtful
def walrus_leaks_from_a_comprehension(x):
    total = 0.0
    partial_sums = [total := total + value for value in x]
    return np.array(partial_sums), total


@doubtful
def list_grows_while_it_is_walked(x):
    queue = [x[0]]
    for k, value in enumerate(queue):
        if k < 3:
            queue.append(value * 2)
    return queue


@doubtful
def dict_view_is_live(x):
    named = {"a": x[0]}
    values = named.values()
    named["b"] = x[1]
    return sum(values)


@doubtful
def key_order_depends_on_the_path(x):
    named = {}
    if x[0] < 0:
        named["a"], named["b"] = 1.0, 2.0
    else:
        named["b"], named["a"] = 3.0, 4.0
    return list(named.values())


@doubtful
def identity_of_views(x):
    return x is x, x[:] is x, np.asarray(x) is x


@doubtful
def sorting_a_list_of_data(x):
    items = [x[0], x[1], x[2]]
    items.sort()
    return items, sorted([x[2], x[0]]), items.index(x[1]), [x[0]] == [x[1]]


@doubtful
def strings_made_from_data(x):
    return f"{x[0]:.1f}" == "0.3", str(len(x)) == "10", len(str(x[0])), bool(f"{x[0]}")


@doubtful
def exception_caught(x):
    try:
        return x[100]
    except IndexError:
        return x[0]


@doubtful
def match_statement(x):
    match len(x):
        case 10:
            return x[0]
    return x[1]


@doubtful
def function_chosen_by_data(x):
    return (np.sin if x[0] > 0 else np.cos)(x)


@doubtful
def closure_made_in_a_branch(x):
    if x[0] > 0:
        scale = x[1] * 2
        step = lambda y: y * scale  # noqa: E731
    else:
        return x
    return step(x)


@doubtful
def list_indexed_by_the_loop(x):
    items = [0.0] * len(x)
    for i in range(len(x)):
        items[i] = items[i - 1] + x[i]
    return items


@doubtful
def list_used_as_a_stack(x):
    stack = [1.0]
    for value in x:
        if value > 0 or len(stack) == 1:
            stack.append(value)
        else:
            stack.pop()
    return sum(stack)


@doubtful
def list_used_as_a_window(x):
    window = [0.0, 0.0]
    for value in x:
        window.append(value + window[0])
        window.pop(0)
    return window


@doubtful
def list_reset_in_a_loop(x):
    items = [1.0]
    for value in x:
        items.clear()
        items.extend([value, 2 * value])
    return items


@doubtful
def slice_of_a_list_that_grows(x):
    items = [1.0, 2.0]
    for value in x:
        items.append(items[-2] + value * items[0])
    return items


@doubtful
def copy_of_a_list_that_grows(x):
    items, total = [1.0], 0.0
    for value in x:
        total += sum(items.copy()) + len(items + [1.0]) + len([*items]) + len(tuple(items))
        items.append(value)
    return total


@doubtful
def one_growing_list_extends_another(x):
    items, more = [], []
    for value in x:
        more.append(value)
        items.extend(more)
    return items


@doubtful
def one_arm_appends_and_the_other_rebinds(x):
    items = [x[0]]
    if x[1] > 0:
        items.append(1.0)
    else:
        items = items + [2.0]
    return items


@doubtful
def truth_of_a_list_that_grows(x):
    items, total = [], 0.0
    for value in x:
        if items:
            total += 1
        if value < 0:
            items.append(value)
    return total, items == [], 0.5 in items


@doubtful
def integers_and_floats_in_one_list(x):
    items = [1]
    for value in x:
        items.append(value)
    return items[0] // 2, items[1]


@doubtful.each
@pytest.mark.parametrize("x", [sample(10), -sample(3)], ids=["long", "short"])
def test_corner_of_the_language_is_right_or_refused(f, x):
    check_right_or_refused(f, x)


BRANCHING = "def f(x):\n    if x > 0:\n        return x * x\n    return -x\n"
STRAIGHT = "def f(x):\n    return np.sum(np.sin(x) * SCALE) + math.exp(x[0])\n"


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(
    "content",
    [
        BRANCHING.replace("\n", "\r\n").encode(),
        BRANCHING.replace("    ", "\t").rstrip().encode(),
        f"# Größe\n{BRANCHING}".replace("x", "ξ").encode("utf-8-sig"),
        f"# coding: latin-1\n{BRANCHING}".replace("x", "é").encode("latin-1"),
        f"from __future__ import annotations\n\x0c\n{BRANCHING}".replace("(x)", "(x: Missing)").encode(),
        'é = "é"; g, f = (lambda x: x), (lambda x: x * x if x > 0 else -x)\n'.encode(),
        b"f = (lambda k: lambda x: x * x if x > k else -x)(0)\n",
        b'if True:\n  def f(x):\n    """a\nb"""\n# c\n    return x * \\\nx if x > 0 else -x\n',
    ],
    ids=["crlf", "tabs", "bom", "latin-1", "annotations", "two lambdas", "nested lambdas", "odd indentation"],
)
def test_source_file(tmp_path, content):
    (path := tmp_path / "mödel.py").write_bytes(content)
    g = jitgrad.grad(imported(path).f)
    assert (g(3.0), g(-3.0)) == (6.0, -1.0)


def test_notebook_cell_redefines_a_function():
    assert jitgrad.grad(defined(BRANCHING)["f"])(3.0) == 6.0
    assert jitgrad.grad(defined(BRANCHING.replace("x * x", "x * 5"))["f"])(3.0) == 5.0


def test_function_without_source_sees_its_globals():
    names = {"np": np, "math": math, "SCALE": 2.0}
    exec(STRAIGHT, names)
    f, x = jitgrad.jit(names["f"]), sample(4)
    for names["SCALE"] in (2.0, 3.0, np.arange(4.0)):
        assert_same(f(x), names["f"](x))
    check_both(names["f"], x)


def test_branch_without_source_is_refused():
    exec(BRANCHING, names := {})
    with pytest.raises(jitgrad.TraceError, match="source is missing"):
        jitgrad.grad(names["f"])(3.0)


@program.each
def test_program_without_source_is_right_or_refused(f):
    code = f.__code__.replace(co_filename="<lost>")
    check_right_or_refused(type(f)(code, f.__globals__, None, f.__defaults__), sample(3))


@pytest.mark.parametrize("edit", ["x * x * 3", "x + x * 2", "x * x * 2 +", "x * x * 2.5"])
def test_source_edited_after_import_is_not_traced(tmp_path, edit):
    (path := tmp_path / "model.py").write_text("def f(x):\n    return x * x * 2\n")
    f = imported(path).f
    path.write_text(f"def f(x):\n    return {edit}\n")
    assert jitgrad.grad(f)(3.0) == 12.0


def test_edit_that_only_moves_a_statement_out_of_a_branch(tmp_path):
    text = "def f(x, k):\n    if k:\n        x = x * 2\n        x = x * 3\n    return x\n"
    (path := tmp_path / "model.py").write_text(text)
    f = imported(path).f
    path.write_text(text.replace("        x = x * 3", "    x = x * 3"))
    assert jitgrad.grad(f)(3.0, 0) == 1.0


def test_reloaded_module_is_traced_anew(tmp_path):
    (path := tmp_path / "model.py").write_text(BRANCHING)
    assert jitgrad.grad(imported(path).f)(3.0) == 6.0
    path.write_text(BRANCHING.replace("x * x", "x * 5.0"))
    assert jitgrad.grad(imported(path).f)(3.0) == 5.0


def test_command_line_program_may_branch():
    script = f"import jitgrad\n{BRANCHING}print(jitgrad.grad(f)(3.0))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "6.0\n"


def test_program_on_standard_input():
    script = "import jitgrad\n@jitgrad.grad\ndef f(x):\n    return x * x * 2\nprint(f(3.0))"
    assert subprocess.check_output([sys.executable, "-"], input=script, text=True) == "12.0\n"


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x

    def __add__(self, other):
        return Slotted(self.x + np.sin(other.x))


@dataclasses.dataclass(slots=True)
class SlottedPair:
    first: float
    second: float = 2.0


@dataclasses.dataclass
class Lazy:
    x: np.ndarray

    @functools.cached_property
    def doubled(self):
        return 2 * self.x


def test_slots_namespaces_and_default_dicts():
    def f(x):
        total, pair, sums = Slotted(0.0), SlottedPair(x[0]), collections.defaultdict(float)
        for value in x:
            total += Slotted(value * total.x + 1)
            pair.first *= value
        for key, value in zip("aba", x[:3], strict=True):
            sums[key] += value
        space = types.SimpleNamespace(sums=collections.OrderedDict(sums), pair=pair)
        return total.x + space.sums["a"] * space.pair.first * pair.second + isinstance(total, Slotted)

    check_both(f, sample(12))
    assert jitgrad.jit(lambda x: SlottedPair(x))(1.0) == SlottedPair(1.0)
    with pytest.raises(AttributeError):
        jitgrad.jit(lambda x: Slotted(x).unset)(1.0)


def test_a_cached_property_is_computed_once_and_differentiated():
    def f(x):
        lazy = Lazy(x)
        lazy.doubled[0] = 5
        return (lazy.doubled**2).sum()

    check_both(f, sample(4))
    given = Lazy(sample(4))
    assert given.doubled is not None
    assert jitgrad.grad(lambda lazy: lazy.doubled.sum())(given).x.tolist() == [2] * 4


def test_match():
    def f(x, kinds):
        total = 0.0
        for k, value in enumerate(x):
            match k % 4:
                case 0 | 2 if value > 0:
                    total += value
                case 1:
                    continue
                case other:
                    total *= value + other
        for kind in kinds:
            match kind:
                case ("scale", factor):
                    total *= factor
                case "square" | None:
                    total **= 2
                case _:
                    total += 1
        return total

    check_both(f, sample(12), [("scale", 3.0), "square", None, ("scale",), "ab"])


def test_a_function_typed_at_the_prompt_can_branch():
    typed = "import jitgrad\ndef f(x):\n    return x * x if x > 0 else -x\n\nprint(jitgrad.grad(f)(3.0))\n"
    assert subprocess.run([sys.executable, "-i"], input=typed, text=True, capture_output=True).stdout == "6.0\n"


def test_annotations_are_not_evaluated():
    names = defined(
        """
        @dataclasses.dataclass
        class Box:
            content: Unknown

        @jitgrad.custom_jvp
        def double(x: Unknown) -> Unknown:
            return 2 * x

        double.defjvps(lambda tangent, out, x: 2 * tangent)

        def f(scale: Unknown, x: Unknown) -> Unknown:
            return scale * double(Box(x).content)
    """,
        dataclasses=dataclasses,
        jitgrad=jitgrad,
    )
    gradient = jitgrad.grad(names["f"], argnums=1)
    assert gradient(3.0, x=1.0) == 6
