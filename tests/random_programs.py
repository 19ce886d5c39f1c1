"""Seeded random NumPy programs, made to tangle control flow, views and in-place writes.

A program takes vectors `x` and `y` of length n, an n by w matrix `m`, n indices `idx` and an integer
`k`. It returns a scalar and the final state of its variables. Each program draws on a random subset
of the constructs, so that rare ones meet often and one refusal does not hide all the rest.
"""

import random
import re

import numpy as np

HEADER = """\
import math

import numpy as np


def damp(z, amount):
    z *= 0.7
    z[::2] += np.sin(amount)


def first_above(z, level):
    for position in range(len(z)):
        if z[position] > level:
            return z[position] * 0.5
    return level


def tail(z):
    return z[1:]


def program(x, y, m, idx, k):
    n, w = m.shape
    a, b, c = {vectors}
    p, q = {matrices}
    r, v = np.cos(m.sum(axis=0)), np.array([0.3, -0.2, 0.5]) + np.sum(x) * 0.1
    s, t, u, j = 0.25, np.sum(y) * 0.1, np.sum(x * y) * 0.1, 0
    items, rows, square, order = [t], [b * 0.5], x[:, None] * np.cos(y), idx[::-1].copy()
"""
FOOTER = """\
    ramp = np.cos(np.arange(n) + 0.5)
    total = {total}
    return total, ({state},)
"""
TERMS = {
    "a": "np.sum(a * ramp)",
    "b": "np.sum(np.sin(b + ramp))",
    "c": "np.dot(c, c + ramp)",
    "p": "np.sum(np.sin(p + ramp[:, None]))",
    "q": "np.sum(q * q * ramp[:, None])",
    "r": "np.sum(np.sin(r))",
    "v": "v[0] * v[1] - v[2]",
    "square": "np.sum(np.sin(square + ramp) * ramp[:, None])",
    "order": "np.sum(x[order] * ramp)",
    "s": "s",
    "t": "np.sin(t)",
    "u": "0.5 * u",
    "j": "0.1 * j * t",
    "np.array(items)": "np.sum(np.sin(np.array(items) + np.arange(len(items))))",
    "np.array(rows)": "np.sum(np.sin(np.array(rows) + ramp))",
}

# Upper-case words are expanded. Lower-case ones in angle brackets are too, but once per line.
NAMES = {"scalar": "stu", "vector": "abc", "matrix": "pq"}
EXPRESSIONS = {
    "S": [
        "<scalar>", "VECTOR[I]", "MATRIX[I, J]", "v[K]", "r[J]", "x[I]", "y[I]", "MATRIX[I][J]", "items[-1]",
        "square[I, I]", "VECTOR[order[I]]", "VECTOR[I] * VECTOR[I]", "S + S", "S - S", "S * np.cos(S)", "math.sin(S)",
        "np.tanh(S * S)", "(S) / (2.0 + (S) ** 2)", "0.1 * I", "np.sum(V) * 0.2", "np.sin(np.dot(V, V))",
        "np.sum(PART) * 0.2", "np.sum(M) * 0.1", "np.max(V)", "(S if TEST else S)", "max(S, 0.123)", "abs(S - 0.321)",
        "first_above(VECTOR, 0.413)", "np.sum(R) * 0.3", "np.sum(<vector>[:<i>] * x[:<i>])",
        "0.2 * sum(np.sin(z) for z in PART)", "np.exp(-(S) ** 2)",
    ],
    "V": [
        "VECTOR", "x", "y", "VECTOR[::-1]", "VECTOR[idx]", "MATRIX[:, J]", "MATRIX[idx, J]", "rows[-1]",
        "VECTOR[order]", "square[I]", "square[:, I]", "np.sin(square @ <vector>)", "0.2 * square.sum(axis=0)", "V + V",
        "V - V", "V * np.cos(V)", "np.sin(V)", "np.tanh(V) * (S)", "V + S", "np.full(n, S)",
        "np.where(V > 0.217, V, V)", "np.maximum(V, 0.119)", "0.3 * np.sum(M, axis=1)", "np.sin((M) @ (R))",
        "np.concatenate((<vector>[1:], <vector>[:1]))", "np.array([np.sin(z) * (S) for z in VECTOR])", "np.zeros(n)",
    ],
    "R": [
        "r", "MATRIX[I]", "m[I]", "R + R", "np.sin(R) * (S)", "0.2 * np.sum(M, axis=0)", "np.sin((V) @ (M))", "r[::-1]",
    ],
    "M": [
        "MATRIX", "m", "MATRIX[::-1]", "MATRIX[idx]", "MATRIX[:, ::-1]", "M + M", "np.sin(M) * (R)",
        "np.cos(M) * (V)[:, None]", "np.sin(V)[:, None] * (R)[None, :]", "np.tanh(M) * (S)", "(M).T.reshape(n, w)",
    ],
    "PART": [
        "VECTOR[:I]", "VECTOR[I:]", "VECTOR[I:I]", "VECTOR[1:-1]", "VECTOR[::2]", "tail(VECTOR)", "MATRIX[:I, J]",
        "VECTOR[I::-2]", "<vector>[<vector> > 0.171]", "VECTOR[idx[:I]]", "VECTOR[k:]", "VECTOR[-3:]",
    ],
    "TEST": [
        "S > 0.137", "S < 0.291", "I % 2 == 0", "I < I", "j > 2", "k > 1", "TEST and TEST", "TEST or TEST", "not TEST",
        "-0.43 < S < 0.57", "np.any(V > 0.911)",
    ],
}  # fmt: skip
LEAF_COUNTS = {"S": 12, "V": 13, "R": 3, "M": 5, "PART": 12, "TEST": 6}  # The first rules, which recurse little.
STATEMENTS = [
    "SCALAR = S", "SCALAR += S", "SCALAR -= S", "SCALAR *= np.cos(S)", "s, t = t, s", "s, t, u = t, u, S", "j += 1",
    "j = I", "VECTOR = np.sin(V)", "VECTOR = 0.5 * (V)", "VECTOR = VECTOR.copy()", "VECTOR += np.sin(V)",
    "VECTOR[:] = V", "VECTOR *= np.cos(S)", "VECTOR[I] = S", "VECTOR[I] += S", "VECTOR[I] *= np.cos(S)",
    "VECTOR[::-1] = V", "<vector>[<i>], <vector>[I] = <vector>[I], <vector>[<i>]", "VECTOR[1:] = VECTOR[:-1]",
    "VECTOR[:-1] += VECTOR[1:]", "<vector>[1:] -= 0.5 * <vector>[:-1]",
    "VECTOR[1:-1] = 0.3 * (<vector>[2:] + <vector>[:-2] - VECTOR[1:-1])", "VECTOR[:<i>] = np.sin(V)[:<i>]",
    "VECTOR[<i>:] += 0.5 * VECTOR[<i>:]", "VECTOR[I:I] = S", "VECTOR[::2] *= 0.5", "VECTOR[idx] = V",
    "VECTOR[idx] += np.sin(V)", "VECTOR[idx[:I]] *= 0.5", "VECTOR[V > 0.213] = S",
    "np.multiply(np.sin(V), V, out=VECTOR)", "VECTOR = VECTOR", "VECTOR = VECTOR[::-1]", "VECTOR = MATRIX[:, J]",
    "r = MATRIX[I]", "r = np.sin(R)", "r += np.sin(R)", "r[J] = S", "v[K] = S", "v = np.sin(v[::-1] + S)",
    "v += np.array([S, S, 0.1])", "MATRIX = np.sin(M)", "MATRIX[I, J] = S", "MATRIX[I, J] += S", "MATRIX[I] = R",
    "MATRIX[I] -= np.sin(R)", "MATRIX[:, J] = V", "MATRIX += np.sin(M)", "MATRIX[1:] = MATRIX[:-1]",
    "MATRIX[:, 1:] += 0.5 * MATRIX[:, :-1]", "MATRIX.T[J] += np.sin(V)", "MATRIX[idx] = M", "MATRIX[:I, J] *= 0.5",
    "MATRIX[...] = R", "damp(VECTOR, S)", "damp(MATRIX[I], S)", "damp(tail(VECTOR), S)", "items.append(S)",
    "rows.append(np.sin(V))", "rows.append(VECTOR.copy())", "view = PART; view *= 0.5",
    "old = <vector>[::-1]; <vector>[I] = S; SCALAR = old[I]", "old = np.sin(<vector>); <vector>[I] = S; VECTOR += old",
    "MATRIX.reshape(-1)[I] = S", "square[I, I] = S", "square[I, I] += S", "square[:, I] -= np.sin(V)",
    "square += 0.5 * square.T", "square = np.sin(square @ square.T)", "square = square.T * np.cos(V)",
    "square[1:, :-1] = square[:-1, 1:]", "order[I] = I % n", "order = order[order]", "order[order] = idx",
    "order[:] = order[::-1]", "VECTOR[order] = V", "old = <vector>[order]; order[I] = 0; VECTOR += old",
    "VECTOR[I] += S; VECTOR[I] -= S",
    "square[I] = 0.5 * (V)",  # Not a bare view: NumPy itself misreads a column that it assigns to a row.
]  # fmt: skip
COMMON = ["a, b = b, a", "a, b, c = b, c, a", "a, b = b, np.sin(a + b)", "p, q = q, p", "VECTOR[I] += S", "SCALAR += S"]
# The header of a loop, and whether its variable is a valid index.
LOOPS = [
    ("range(n)", True), ("range(1, n)", True), ("range(n - 1, -1, -1)", True), ("range(0, n, 2)", True), ("idx", True),
    ("range(I)", True), ("range(I + 1, n)", True), ("range(min(k, n))", True), ("reversed(range(n))", True),
    ("range(n)", True), ("range(n)", True), ("range(1, n - 1)", True), ("range(0, n - 1)", True), ("order", True),
    ("range(k)", False), ("range(2)", False), ("range(5)", False), ("range(w)", False), ("(0, 2)", False),
]  # fmt: skip
MAX_DEPTH = 3


class _Writer:
    def __init__(self, rng):
        self.random = rng
        self.statements = rng.sample(STATEMENTS, rng.choice([3, 6, 12, 30])) + rng.sample(COMMON, rng.randrange(3))
        self.expressions = {
            kind: [rule for rule in rules if rng.random() < 0.5 or rule == rules[0]]
            for kind, rules in EXPRESSIONS.items()
        }
        self.budget = rng.choice([0, 0, 1, 2])  # How deep expressions nest.
        self.exit_rate = rng.choice([0, 0.1, 0.25])
        self.indices, self.counters, self.interior, self.loops = [], [], [], 0

    def expand(self, template, budget=None):
        shared, budget = {}, self.budget if budget is None else budget

        def replace(found):
            word = found[0]
            if word.startswith("<"):
                return shared.setdefault(word, self.word(word[1:-1].upper(), budget))
            return self.word(word, budget)

        return re.sub(r"<[a-z]+>|(?<![.\w])[A-Z]+\b", replace, template)

    def word(self, word, budget):
        choice = self.random.choice
        if word.lower() in NAMES:
            return choice(NAMES[word.lower()])
        if word == "I":
            if not self.indices + self.counters or self.random.random() < 0.15:
                return choice(["0", "-1", "(n // 2)", "(j % n)", "(k % n)", "idx[0]"])
            name = choice(self.indices + self.counters)
            own = [name, name, name, f"({name} - 1)", f"idx[{name}]", f"(n - 1 - {name})"]
            own += [f"({name} + 1)"] * 2 * (name in self.interior)
            return choice([f"(({name} + 1) % n)", *own * (name in self.indices)])
        if word in "JK":
            varying = [f"({name} % {'w' if word == 'J' else 3})" for name in self.indices + self.counters]
            return choice(["0", "-1", *varying])
        simple = EXPRESSIONS[word][: LEAF_COUNTS[word]]
        rules = [rule for rule in self.expressions[word] if rule in simple or budget > 0]
        return self.expand(choice(rules), budget - 1 - self.random.randrange(2))

    def block(self, depth, length):
        return [f"    {line}" for _ in range(length) for line in self.statement(depth)]

    def statement(self, depth):
        rng = self.random
        in_loop = bool(self.indices + self.counters)
        if rng.random() < self.exit_rate:
            way_out = rng.choice(["break", "continue"] * 2 * in_loop + ["return RESULT"])
            return [self.expand("if TEST:"), *self.block(MAX_DEPTH, rng.randrange(2)), f"    {way_out}"]
        if depth >= MAX_DEPTH or rng.random() > (0.6, 0.35, 0.25)[depth]:
            return self.expand(rng.choice(self.statements)).split("; ")
        if rng.random() < (0.5 if in_loop else 0.3):
            lines = [self.expand("if TEST:"), *self.block(depth + 1, rng.randint(1, 2))]
            return lines + ["else:", *self.block(depth + 1, rng.randint(1, 2))] * rng.randrange(2)
        return self.loop(depth)

    def loop(self, depth):
        rng = self.random
        self.loops += 1
        name, (over, is_index), kind = f"i{self.loops}", rng.choice(LOOPS), rng.random()
        if kind < 0.2:
            test = rng.choice([f"{name} < 3 and (TEST)", f"{name} < k", f"{name} < 4 and s < 0.777"])
            lines, is_index = [f"{name} = 0", self.expand(f"while {test}:"), f"    {name} += 1"], False
        elif kind < 0.3:
            lines, is_index = [self.expand(f"for {name}, SCALAR in enumerate(VECTOR):")], True
        else:
            lines = [self.expand(f"for {name} in {over}:")]
            self.interior += [name] * over.endswith(" n - 1)")
        names = self.indices if is_index else self.counters
        names.append(name)
        lines += self.block(depth + 1, rng.randint(1, 3))
        names.pop()
        return lines + (["else:", *self.block(MAX_DEPTH, 1)] if rng.random() < self.exit_rate else [])


def source_for(seed):
    return source_from(random.Random(seed))


def source_from(rng):
    """The text of a module that defines `program`."""
    writer = _Writer(rng)
    vectors = rng.choice(["x, y, x * y", "x.copy(), np.sin(y), np.zeros(n)", "x * y, y.copy(), x + 0.5"])
    header = HEADER.format(vectors=vectors, matrices=rng.choice(["m, m * m", "m.copy(), np.zeros((n, w))"]))
    body = "\n".join(writer.block(0, rng.randint(1, 4)))
    # Leaving variables out lets the passes find dead code, and independent iterations.
    assigned = " ".join(re.findall(r"^ *[^=\n]*[=(]", body, re.MULTILINE))
    names = {name: re.sub(r"np.array\((\w+)\)", r"\1", name) for name in TERMS}
    used = [name for name in TERMS if rng.random() < (0.7 if re.search(rf"\b{names[name]}\b", assigned) else 0.1)] or [
        "a"
    ]
    state = ", ".join(rng.sample(used, rng.randint(1, len(used))) if rng.random() < 0.5 else ["n"])
    footer = FOOTER.format(total=" + ".join(["np.sum(y)", *(TERMS[name] for name in used)]), state=state)
    return f"{header}{body.replace('RESULT', f'np.sum(a * b) + s * t, ({state},)')}\n{footer}"


def arguments_for(seed, n, w):
    rng = np.random.default_rng([seed, n, w])
    floats = (rng.uniform(-1, 1, shape) for shape in (n, n, (n, w)))
    return *floats, rng.integers(0, max(n, 1), n), int(rng.integers(0, 5))


INDEXING = {
    "N": ["n", "n", "k", "j", "i", "i", "1", "2", "3", "11", "-1", "-2"],
    "E": [
        "N", "N", "N", "(E + E)", "(E - E)", "(-E)", "(2 * E)", "(E // 2)", "(E // -3)", "(E % 3)", "(E % n)",
        "(N * N)", "(E // n)", "min(E, E)", "max(E, E)", "abs(E)", "(E if E < E else E)",
    ],
    "B": ["", "E", "E"],
    "SLICE": ["B:B", "B:B", "B:B:2", "B:B:-1", "B:B:-3"],
    "PART": [
        "y[SLICE]", "y[SLICE][SLICE]", "y[E]", "y[SLICE][E]", "m[SLICE, SLICE].reshape(-1)[SLICE]", "m[E, SLICE]",
        "y[np.arange(E, E)]", "y[np.arange(n)[SLICE] - N]", "m.reshape(-1)[SLICE]", "m.T[SLICE, E]", "y[:E] * y[E:]",
    ],
    "RANGE": [
        "range(E)", "range(E, E)", "range(E, E, 2)", "range(E, E, -1)", "range(E, E, -3)", "range(n)", "range(n)",
    ],
    "STEP": [
        "total = 0.9 * total + weighed(PART)", "total += weighed(PART)", "y[SLICE] += 0.01 * E", "y[E] = 0.1 * E",
        "total += len(RANGE) + len(y[SLICE])", "y[SLICE] = y[SLICE]", "if E < E: total += weighed(PART)",
    ],
}  # fmt: skip
INDEXING_SOURCE = """\
def weighed(part):
    flat = np.ravel(part)
    return np.sum(np.sin(flat + np.arange(len(flat))))


def program(x, k, j):
    n, y, m, total, i = len(x), x.copy(), x[:, None] * np.arange(3), 0.0, 1
    {}
    return total + weighed(y)
"""


def _expanded(template, grammar, leaf_for, rng, depth=0):
    """`leaf_for` says what a recursive word becomes once it is deep enough."""

    def replace(found):
        is_recursive = found[0] in leaf_for
        rules = [leaf_for[found[0]]] if is_recursive and depth > 3 else grammar[found[0]]
        return _expanded(rng.choice(rules), grammar, leaf_for, rng, depth + 1 + is_recursive)

    return re.sub(r"(?<![.\w])[A-Z]+\b", replace, template)


def indexing_source_for(seed):
    """A program whose indices, slices and ranges are random expressions in a length and two integers."""
    rng = random.Random(seed)
    return INDEXING_SOURCE.format(
        _expanded(rng.choice(["STEP", "for i in RANGE:\n        STEP"]), INDEXING, {"E": "N"}, rng)
    )


# Every number is a small multiple of a quarter, so that rounding cannot turn a comparison or a conversion.
MIXING = {
    "NAME": ["x", "y", "x", "y", "z", "small", "count", "flags", "rows"],
    "LEAF": [
        "NAME", "NAME", "NAME", "NAME[0]", "NAME[::-1]", "2", "0.5", "True", "np.float32(1.5)", "np.int16(3)",
        "i",
    ],
    "DTYPE": ["np.float32", "np.float64", "np.int32", "np.int64", "np.complex64", "bool"],
    "E": [
        "LEAF", "(E + E)", "(E - LEAF)", "(E * LEAF)", "(E / 4)", "(NAME // 2)", "(NAME % 3)", "np.where(flags, E, E)",
        "np.asarray(E).real.astype(DTYPE)", "np.sum(E)", "np.maximum(np.real(E), np.real(E))", "(np.real(E) > 0.6)",
        "np.cumsum(NAME, axis=-1)", "np.dot(NAME, y)", "np.stack([x, small])[1]", "abs(NAME.real)",
    ],
    "WRITE": [
        "NAME[...] = np.real(E) % 8", "NAME += E", "NAME *= LEAF", "NAME[0] = np.sum(np.real(E)) % 8",
        "NAME[1:] -= NAME[:-1]",
    ],
    "STEP": ["WRITE", "WRITE", "for i in range(3):\n        WRITE", "if np.sum(np.real(E)) > 0.6:\n        WRITE"],
}  # fmt: skip
MIXING_SOURCE = """\
def program(x, y, z, small, count, flags, rows):
    i = 1
    STEP
    STEP
    i = 2
    result = E
    return np.sum(np.real(result) * 0.5) + np.sum(x * y), (result, x, y, z, small, count, flags, rows)
"""


def mixing_source_for(seed):
    """A program that mixes dtypes and Python's numbers, in expressions and in writes."""
    return _expanded(MIXING_SOURCE, MIXING, {"E": "LEAF"}, random.Random(seed))


def mixing_arguments_for(seed, n):
    x, y, real, imag, small, count, flags, *rows = np.random.default_rng(seed).integers(0, 9, (9, n))
    floats = (x / 4 - 1, np.float32(y / 4 - 1), np.complex64(real / 4 + 0.5j * imag))
    return *floats, np.int8(small - 4), np.uint16(count), flags > 4, np.int32(rows)


# `a`, `b` and `c` are Python integers of any size, and `key` is a NumPy integer.
INTEGERS = {
    "NAME": ["a", "b", "c"],
    "LEAF": ["NAME", "NAME", "NAME", "i", "n", "len(keys)", "int(key)", "1", "-3", "10", "1000003", "2**31", "2**62"],
    "E": [
        "LEAF", "(E + E)", "(E - LEAF)", "(E * LEAF)", "(LEAF * LEAF)", "(E // LEAF)", "(E % LEAF)", "(E % 2**32)",
        "(LEAF) ** 3", "3**i", "(E << i)", "(E >> 7)", "(E & 0xFFFFF)", "(E ^ LEAF)", "(-E)", "abs(E)", "(~E)",
        "(E if i % 2 else LEAF)", "min(LEAF, LEAF)",
    ],
    "WRAPPING": [
        "key * 2**30 * 2**20 // 2**20", "key * key + keys[1]", "(key + 2**62) % 1000", "key + (key + 2**62 > key)",
        "np.maximum(keys * 2**31, keys)[i % 2]", "abs(key * 4) // 4",
    ],
    "STEP": ["NAME = E", "NAME = E", "NAME += LEAF", "NAME *= LEAF", "a, b = b, a + b", "key = WRAPPING"],
    "RESULT": ["NAME", "NAME * 0.5", "NAME * 0.5", "E * 0.5", "NAME % 1009", "NAME & 255", "key"],
}  # fmt: skip
INTEGER_SOURCE = """\
def program(a, b, n, keys):
    c, i, key = 1, 2, keys[0]
    STEP
    for i in range(n):
        STEP
        if i % 3 == 1:
            STEP
    return RESULT
"""


def create_integer_source(rng):
    """Return a program whose integers may overflow int64."""
    return _expanded(INTEGER_SOURCE, INTEGERS, {"E": "LEAF"}, rng)


def create_integer_arguments(rng):
    a, b, *keys = (rng.choice([-1, 1, 1]) * rng.getrandbits(rng.choice([3, 12, 30, 45, 63])) for _ in range(12))
    return a, b, rng.choice([2, 4, 9]), np.array(keys)


ALIASING = {
    "NAME": ["a", "b", "c"],
    "V": ["NAME", "NAME", "NAME[::-1]", "x", "y[::-1]", "m[:, i % 2]", "p[:, -1]", "np.sin(NAME)", "(NAME + y)"],
    "ASSIGN": ["NAME = V", "NAME = V", "a, b = b, a", "a = b = V", "b, c = V, b"],
    "TEST": ["x[i] > 0", "NAME[0] > 0.1", "idx[i] % 2 == 0"],
    "STEP": [
        "ASSIGN", "if TEST:\n        ASSIGN", "for i in range(idx[0] % 3):\n        ASSIGN\n        ASSIGN",
        "for i in range(len(x)):\n        ASSIGN\n        if TEST:\n            ASSIGN",
    ],
    "RESULT": ["NAME", "NAME", "NAME[1:]", "NAME[::2]", "NAME[:, None]", "p", "p[k % 2]", "m.T"],
}  # fmt: skip
ALIASING_SOURCE = """\
def program(x, y, m, idx, k):
    a, b, c, p, i = x * 2, y, x + y, m + 1, 0
    STEP
    i = 0
    STEP
    return RESULT, RESULT, RESULT
"""


def create_aliasing_source(seed):
    """Return a program whose results are views of each other and of its arguments, depending on the path."""
    return _expanded(ALIASING_SOURCE, ALIASING, {}, random.Random(seed))
