"""Arguments of any layout and dtype, also when they change between calls of one compiled function."""

import gc
import sys
import weakref

import numpy as np
import pytest
from checks import assert_same, check_right_or_refused, check_value, interpreted, sample

import jitgrad


def misaligned(m):
    shifted = np.frombuffer(bytearray(m.nbytes + 1), m.dtype, offset=1).reshape(m.shape)
    shifted[...] = m
    return shifted


def record_field(m):
    records = np.zeros(m.shape, [("flag", np.int8), ("value", m.dtype)])
    records["value"] = m
    return records["value"]


# Each gives the same values, in new memory.
LAYOUTS = {
    "plain": np.array,
    "fortran": lambda m: np.array(m, order="F"),
    "strided": lambda m: np.repeat(m, 2, axis=1)[:, ::2],
    "reversed": lambda m: m[::-1, ::-1].copy()[::-1, ::-1],
    "swapped bytes": lambda m: m.astype(m.dtype.newbyteorder()),
    "swapped fortran": lambda m: m.astype(m.dtype.newbyteorder(), order="F"),
    "misaligned": misaligned,
    "record field": record_field,
}


def weighed(m):
    return np.sum(m * m * np.arange(m.shape[1])) + m[0, -1]


def shift_rows(m):
    m[1:] += m[:-1]
    return m[0, -1]


@pytest.mark.parametrize("first", ["plain", "fortran", "strided"])
@pytest.mark.parametrize("shape", [(10, 10), (2, 3)], ids=str)
def test_layouts_after_one_another(first, shape):
    g, shift, m = jitgrad.grad(weighed), jitgrad.jit(shift_rows), sample(*shape)
    slopes, shifted = 2 * m * np.arange(shape[1]), m.copy()
    slopes[0, -1] += 1
    shift_rows(shifted)
    for layout in (LAYOUTS[first], *LAYOUTS.values(), LAYOUTS[first]):
        given = layout(m)
        assert_same(g(given), slopes)
        assert shift(given) == m[0, -1]
        np.testing.assert_allclose(given, shifted, rtol=1e-15)


@pytest.mark.parametrize("first", LAYOUTS)
def test_write_through_ravel_depends_on_layout(first):
    def f(m):
        m.ravel()[1] = 9.0
        return m.sum()

    compiled = jitgrad.jit(f)
    for layout in (LAYOUTS[first], *LAYOUTS.values()):
        try:
            got = compiled(layout(sample(10, 10)))
        except jitgrad.TraceError:
            assert layout is not np.array
        else:
            assert_same(got, f(layout(sample(10, 10))))


def test_read_only_and_broadcast_arguments():
    m = np.broadcast_to(sample(10), (10, 10))
    assert_same(jitgrad.grad(weighed)(m), jitgrad.grad(weighed)(m.copy()))


def test_jit_cannot_write_to_a_read_only_argument():
    shift, m = jitgrad.jit(shift_rows), sample(10, 10)
    shift(m.copy())
    m.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        shift(m)
    assert_same(m, sample(10, 10))
    assert jitgrad.grad(shift_rows)(m)[0, -1] == 1.0


def test_read_only_argument_is_fine_if_the_write_is_not_reached():
    def f(x):
        if x[0] > 5:
            x[0] = 5.0
        return x[0]

    compiled = jitgrad.jit(f)
    assert compiled(np.broadcast_to(1.0, 3)) == 1.0
    with pytest.raises(ValueError, match="read-only"):
        compiled(np.broadcast_to(9.0, 3))
    assert compiled(np.full(6, 9.0)[::2]) == 5.0


def test_memory_mapped_file(tmp_path):
    np.save(tmp_path / "m.npy", m := sample(10, 10))
    mapped = np.load(tmp_path / "m.npy", mmap_mode="r+")
    jitgrad.jit(shift_rows)(mapped)
    shift_rows(m)
    assert_same(mapped, m)


def test_shapes_after_one_another():
    def f(a, b):
        return np.sum(a * b, axis=-1)

    compiled = jitgrad.jit(f)
    for a, b in [(12, 12), (12, 1), (1, 12), (0, 0), (2, 2), (3, 3), ((3, 1), 3), (12, ()), (13, 13)]:
        args = np.random.default_rng(0).random(a), np.random.default_rng(1).random(b)
        assert_same(compiled(*args), f(*args))


@pytest.mark.parametrize("length", [0, 3, 50])
@pytest.mark.parametrize("kind", [list, tuple])
def test_sequence_of_floats(kind, length):
    gradient = jitgrad.grad(lambda xs: sum(x * x for x in xs) + 0.0)(kind(sample(length).tolist()))
    assert type(gradient) is kind
    assert_same(np.array(gradient), 2 * sample(length))


@pytest.mark.parametrize("length", [3, 50])
@pytest.mark.parametrize(
    "f",
    [
        lambda xs: np.asarray(xs) * 2,
        lambda xs: len(xs + xs) + len(xs * 2),
        lambda xs: xs[1:][-1] + max(xs),
        lambda xs: [x * np.float32(2) for x in xs[:2]],
        lambda xs: (xs.count(1.0), 1.0 in xs, xs == xs[:]),
        lambda xs: (lambda first, *rest: len(rest))(*xs),
    ],
)
def test_list_stays_a_list(f, length):
    check_right_or_refused(f, [1.0] * length)


def test_nested_lists_and_index_lists():
    check_value(lambda rows, picks: np.array(rows)[picks] @ rows[0], [[1, 2.5], [3, 4]], [1, 0] * 20, compiled=True)


@pytest.mark.parametrize(
    "x", [1.5, np.float64(1.5), np.float32(1.5), np.array(1.5), np.array([[1.5]], np.float32)], ids=repr
)
def test_gradient_has_the_shape_and_dtype_of_its_argument(x):
    assert_same(jitgrad.grad(lambda x: np.sum(x * x * np.ones(2)))(x), 4 * x)


def test_kinds_of_scalar_after_one_another():
    def f(x, k):
        return x * k

    compiled, x = jitgrad.jit(f), np.ones(2, np.float32)
    for k in (20.0, np.float64(20), 20, np.int64(20), np.int8(20), True, np.array(20.0), 1, 1.0):
        assert_same(compiled(x, k), f(x, k))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int32, np.uint64, np.longlong, np.float32])
def test_dtypes_follow_numpy(dtype):
    def f(x):
        return x + x, x * 2, x * 0.5, x / 3, x > 1, x.sum(), x[3] * x[4], x + np.int16(1), x // 2, abs(x)

    check_value(f, (np.arange(12) * 11).astype(dtype), compiled=True)


def test_integers_at_and_beyond_64_bits():
    compiled = jitgrad.jit(lambda k: k / 2)
    for k in (20, 2**63 - 1, -(2**63), 2**63, 10**30):
        assert compiled(k) == k / 2


def test_dtype_that_depends_on_the_path_is_promoted():
    assert_same(jitgrad.jit(lambda x: x[0] if x[0] > 0 else np.float64(0))(np.ones(2, np.float32)), np.float64(1))


def test_zero_dimensional_argument_is_written():
    def f(total):
        total += 1.0

    check_value(f, np.array(2.0), compiled=True)


@pytest.mark.parametrize(
    "x", [np.ma.array([1.0, 2.0], mask=[0, 1]), np.array([1.0, None]), np.array(["a"]), np.zeros(2, "m8[s]")], ids=repr
)
def test_other_kinds_of_array_are_refused_also_after_a_good_call(x):
    compiled = jitgrad.jit(lambda x: x.sum())
    compiled(np.ones(2))
    with pytest.raises(jitgrad.TraceError, match="not supported"):
        compiled(x)


def test_calls_leak_no_references():
    g, x = jitgrad.value_and_grad(lambda x, k: x[k[0]]), sample(20)
    good, bad = np.array([1]), np.array([20])
    g(x, good)
    watched = x, good, bad, x.dtype, good.dtype
    before = list(map(sys.getrefcount, watched))
    for _ in range(100):
        result = weakref.ref(g(x, good)[1])
        with pytest.raises(IndexError):
            g(x, bad)
    assert result() is None
    assert all(abs(sys.getrefcount(thing) - count) < 20 for thing, count in zip(watched, before, strict=True))


def test_first_arguments_are_not_kept_alive():
    g, x = jitgrad.grad(lambda x, k: x[k[0]]), sample(20)
    g(x, np.array([1]))
    x = weakref.ref(x)
    gc.collect()
    assert x() is None


def test_write_to_an_array_that_overlaps_itself_is_refused():
    def bump(a):
        a[0] += 1.0
        return a[1, 0]

    compiled, base = jitgrad.jit(bump), np.zeros(12)
    assert compiled(np.zeros((6, 2))[::2]) == 0.0
    with pytest.raises(jitgrad.TraceError, match="overlap"):
        compiled(np.lib.stride_tricks.as_strided(base, (3, 2), (8, 8)))


def test_a_view_of_an_argument_is_returned_as_a_view():
    compiled = jitgrad.jit(lambda m: (m[1:, ::-2].T, m.reshape(-1)[3:]))
    for m in (sample(10, 9), sample(12, 11)):
        for ours, theirs in zip(compiled(m), compiled.__wrapped__(m), strict=True):
            assert ours.__array_interface__ == theirs.__array_interface__


def test_a_long_list_of_pairs_is_one_input():
    pairs = [(float(k), 0.5) for k in range(300)]
    gradient = jitgrad.grad(lambda points: sum(x * y for x, y in points))
    assert gradient(pairs) == [(y, x) for x, y in pairs]
    assert len(gradient.lower(pairs).forward_ir.body.params) == 2  # The length and the table.


def test_instances_of_a_float_subclass_are_not_frozen():
    class Metres(float):
        pass

    double = jitgrad.jit(lambda length: 2 * length)
    assert [double(Metres(1.5)), double(Metres(2.5))] == [3.0, 5.0]


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint8])
@pytest.mark.parametrize("f", [np.fmod, np.floor_divide])
def test_division_of_the_extreme_integers(f, dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.min + 1, max(limits.min, -1), 0, 2, limits.max], dtype)
    with np.errstate(all="ignore"):
        assert_same(jitgrad.jit(f)(values, values[:, None]), f(values, values[:, None]))


def test_int64_arithmetic_wraps_round():
    def scramble(state):
        for _ in (0, 1, 2):
            state = state * 6364136223846793005 + 1442695040888963407
        return state // 4

    with np.errstate(over="ignore"):
        assert jitgrad.jit(scramble)(np.int64(1234)) == scramble(np.int64(1234))


def test_one_buffer_reached_through_two_closures():
    scratch = np.zeros(3)

    def writer(buffer):
        return lambda x: buffer.fill(x)

    write = writer(scratch)
    assert jitgrad.grad(lambda x: (write(x), scratch.sum())[1])(2.0) == 3.0
    assert not scratch.any()


def test_text_of_an_array_is_not_made_up():
    with pytest.raises(jitgrad.TraceError):
        jitgrad.jit(lambda x: f"{x}")(np.ones(2))


def test_a_length_that_follows_from_a_later_integer():
    def f(x, half):
        return np.sum(abs(x * np.arange(2 * half) * 1j) ** 2)

    x, weights = sample(20), np.arange(20.0) ** 2
    assert_same(jitgrad.grad(f)(x, 10), 2 * weights * x)
    assert_same(interpreted(jitgrad.grad(f, device="cuda"), x + 1j, 10), 2 * weights * (x + 1j))
    assert_same(jitgrad.hessian(f, sparse=True)(x, 10).toarray(), np.diag(2 * weights))
    assert_same(jitgrad.gradients(jitgrad.trace(f, x, 10), 0, 0)(np.tile(x, 2), 20)[:20], 2 * weights * x)
