"""Views alias and copies do not, exactly as in NumPy."""

import numpy as np
import pytest
from checks import Cases, assert_same, check_both, check_gradient, check_right_or_refused, check_value, defined, sample

import jitgrad

program, doubtful = Cases(), Cases()


def weighed(x):
    """A scalar that tells the positions of an array apart."""
    flat = x.reshape(-1)
    return np.sum(np.sin(flat + np.arange(len(flat))))


@program
def second_name_sees_a_write(x):
    y = x
    y *= y
    return weighed(x)


@program
def rebinding_ends_the_alias(x):
    y = x
    y = y + 1
    y[0] = 5.0
    return weighed(x * y)


@program
def view_of_a_view(x):
    inner = x[::-1][1:][::2]
    inner **= 2
    x[-2] *= 3
    return weighed(x) * weighed(inner)


@program
def scalar_read_is_a_copy(x):
    first = x[0]
    x[0] = x[1] * x[2]
    first += 1
    return first * x[0]


@program
def expression_keeps_old_values(x):
    before = np.exp(x)
    x[1:] = 0.5
    return weighed(before * x)


@program
def shifts_in_both_directions(x):
    x[1:] *= x[:-1]
    x[:-1] -= x[1:]
    x[::-1] = x
    return weighed(x)


@program
def element_broadcast_over_its_own_array(x):
    x -= x[1]
    x *= x[:1]
    return weighed(x)


@program
def matrix_plus_its_own_transpose(x):
    m = x[:, None] * np.exp(x)
    m += m.T
    m -= m[0]
    return weighed(m)


@program
def product_written_over_its_operand(x):
    m = np.sin(x[:, None] - 2 * x)
    x[:] = m @ x
    m[...] = m @ m
    return weighed(m) + weighed(x)


@program
def swapping_rows_by_views_duplicates_one(x):
    m = x[:, None] * np.exp(x)
    m[0], m[1] = m[1], m[0]
    return weighed(m)


@program
def swapping_rows_by_index_lists(x):
    m = x[:, None] * np.exp(x)
    m[[0, 1]] = m[[1, 0]]
    return weighed(m)


@program
def rows_of_a_loop_are_views(x):
    m = x[:, None] * np.exp(x)
    for row in m:
        row /= 2 + np.sum(row * row)
    return weighed(m)


@program
def reshape_is_a_view(x):
    m = np.zeros((2, len(x)))
    m.reshape(-1)[1 : len(x) + 1] = x
    m.ravel()[0] = x[1]
    m.flatten()[1] = 100.0
    return weighed(m)


@program
def gather_is_a_copy(x):
    picked = x[np.array([0, 1, 1])]
    picked *= 2
    x[x > 0][:] = 7.0
    return weighed(x) + weighed(picked)


@program
def conversions_copy_only_when_numpy_does(x):
    np.asarray(x)[0] *= 2
    np.array(x)[1] *= 3
    x.astype(np.float64)[2] *= 4
    (+x)[0] = (x * 1)[1] = (x + 0)[2] = 9.0
    return weighed(x)


@program
def equal_allocations_stay_apart(x):
    a, b, c, d = np.zeros(len(x)), np.zeros(len(x)), np.sin(x), np.sin(x)
    a[0], c[1] = x[0], x[2]
    return weighed(a - b) + weighed(c - 2 * d)


@program
def last_repeated_index_wins(x):
    y = np.zeros(3)
    y[np.array([1, 1, 0])] = x[:3]
    y[np.array([2, 2])] += x[1:3]
    return weighed(y)


@program
def double_buffering(x):
    old, new = x.copy(), np.zeros_like(x)
    for _ in range(11):
        new[1:-1] = np.sin(old[2:] + old[:-2])
        old, new = new, old
    return weighed(old) - weighed(new)


@program
def three_buffers_in_rotation(x):
    past, now, future = np.zeros_like(x), x.copy(), np.ones_like(x)
    for _ in range(10):
        future[1:] = np.cos(now[:-1]) - 0.5 * past[1:]
        past, now, future = now, future, past
    return weighed(now + 2 * future)


@program
def buffers_swapped_in_one_arm(x):
    a, b = x * x, x.copy()
    if x[0] > 0:
        for _ in range(len(x) | 1):
            a, b = b, a
    return weighed(a) - 2 * weighed(b)


@program
def result_of_a_loop_that_surely_ran_is_written(x):
    y = x
    for _ in range(10):
        y = np.sin(y)
    y /= np.sum(y * y)
    return weighed(y * x)


@program
def index_array_written_after_a_gather(x):
    order = np.arange(len(x))[::-1].copy()
    picked, first = x[order], x[order[0] :]
    order[order] = np.arange(len(x)) % 2
    return weighed(picked * x[order]) + weighed(first)


@program
def previous_state_kept_by_name(x):
    previous = now = x
    for _ in range(10):
        previous, now = now, np.sin(now) - 0.5 * previous
    return weighed(now)


@program
def previous_state_kept_and_a_fresh_array_written(x):
    now = x
    for _ in range(10):
        previous = now
        now = previous.copy()
        now[1:] += 0.1 * previous[:-1] ** 2
    return weighed(now - previous)


@program
def fresh_array_written_in_the_next_iteration(x):
    y = x.copy()
    for _ in range(10):
        y[0] = 0.0
        y = np.sin(y + y[::-1])
    return weighed(y)


@program
def best_so_far_is_copied(x):
    best, trial = x.copy(), x.copy()
    for i in range(len(x)):
        trial[i] *= -1.5
        if np.sum(trial) > np.sum(best):
            best = trial.copy()
    best[0] += 1
    return weighed(best)


@program
def view_chosen_by_data(x):
    half = x[:2] if x[0] > 0 else x[1:3]
    half *= half
    return weighed(x)


@program
def helper_writes_to_a_view(x):
    def clip_start(part):
        part[0] *= part[1]
        part = part + 1
        part[1] = 0.0

    clip_start(x[1:])
    return weighed(x)


@program
def one_array_in_two_containers(x):
    items, named = [x, x[::-1]], {"x": x}
    items[1][0] = x[0] ** 2
    named["x"] *= 2
    return weighed(items[0])


@program
def zero_dimensional_array_mutates(x):
    total = np.zeros(())
    alias = total
    for value in x:
        total += value * value
    return alias * 1.0


@program
def out_argument(x):
    y = np.empty_like(x)
    np.multiply(x, x[::-1], out=y)[0] = 0.5
    np.add(y[:-1], y[1:], out=y[1:])
    return weighed(y)


@program
def loop_sees_writes_ahead_of_it(x):
    for i, value in enumerate(x[:-1]):
        x[i + 1] += np.sin(value)
    return weighed(x)


@program.each
@pytest.mark.parametrize("length", [3, 10])
def test_program(f, length):
    check_both(f, sample(length))


@pytest.mark.parametrize("f", [shifts_in_both_directions, product_written_over_its_operand, three_buffers_in_rotation])
def test_compiled(f):
    check_both(f, sample(37), compiled=True)


@doubtful
def array_chosen_by_data(x):
    a, b = x.copy(), -x
    chosen = a if x[0] > 0 else b
    chosen[0] = 9.0
    return a, b


@doubtful
def alias_made_in_some_iteration(x):
    best, trial = x.copy(), x.copy()
    for i in range(len(x)):
        trial[i] += 1
        if x[i] > 0:
            best = trial
    return best


@doubtful
def one_array_appended_many_times(x):
    history = []
    for _ in range(12):
        x += 1
        history.append(x)
    return np.array(history)


@doubtful
def view_appended_and_written_later(x):
    m, rows = x[:, None] * x, []
    for row in m:
        rows.append(row)
    m[0] = 0.0
    rows[1][:] = 1.0
    return np.array(rows), m


@doubtful
def last_item_of_a_growing_list_written(x):
    rows = [x.copy()]
    for _ in range(12):
        rows[-1][0] = 0.0
        rows.append(rows[-1] + 1)
    return np.array(rows)


@doubtful
def first_item_of_a_grown_list_written(x):
    rows = [x]
    for _ in range(12):
        rows.append(rows[-1] + 1)
    for row in rows:
        row *= 2
    return np.array(rows)


@doubtful
def reshape_of_a_transpose_is_a_copy(x):
    m = x[:, None] * np.exp(x)
    m.T.reshape(-1)[1] = 9.0
    return m


@doubtful
def result_in_fortran_order_is_copied_by_ravel(x):
    m = (x[:, None] * np.exp(x)).T * 2
    m.ravel()[1] = 9.0
    return m


@doubtful
def ravel_of_a_strided_vector_is_a_copy(x):
    x[::2].ravel()[0] = 9.0
    x[::2].reshape(-1, 1)[1] = 8.0
    return x


@doubtful
def zero_dimensional_array_or_scalar(x):
    cell = np.zeros(())
    total = cell if x[0] > 0 else 1.0
    total += 2.0
    return cell


@doubtful
def list_chosen_by_data(x):
    first, second = [0.0], [1.0]
    (first if x[0] > 0 else second)[0] = 5.0
    return first, second


@doubtful
def list_under_two_names_after_a_branch(x):
    if x[0] > 0:
        a = [x[0]]
        b = a
    else:
        a, b = [x[1]], [x[2]]
    a[0] = 7.0
    return b


@doubtful
def view_and_base_rebound_together(x):
    for _ in range(len(x)):
        base = x * 2
        view = base[1:]
    view[0] = 9.0
    return base


@doubtful
def swap_then_write_through_an_older_name(x):
    a, b = x, x * 2
    for _ in range(len(x)):
        a, b = b, a
    x[0] = 9.0
    return a, b


@doubtful.each
@pytest.mark.parametrize("x", [sample(10), -sample(11), sample(3)], ids=["long", "negated", "short"])
def test_alias_that_depends_on_the_path_is_right_or_refused(f, x):
    check_right_or_refused(f, x)


def add_shifted(target, source):
    for i in range(len(target)):
        target[i] += source[i]
    return np.sum(target * source)


@pytest.mark.parametrize("transform", [jitgrad.jit, jitgrad.grad])
def test_writing_to_overlapping_arguments_is_refused_also_after_a_good_call(transform):
    g, x = transform(add_shifted), sample(12)
    g(x[:6], x[6:])
    before = x.copy()
    for target, source in ((x[1:7], x[:6]), (x[:6], x[:6]), (x[:6], x[5::-1])):
        with pytest.raises(jitgrad.TraceError, match="shares memory"):
            g(target, source)
    assert_same(x, before)


def test_interleaved_arguments_do_not_overlap():
    ours, theirs = sample(12), sample(12)
    assert_same(jitgrad.jit(add_shifted)(ours[::2], ours[1::2]), add_shifted(theirs[::2], theirs[1::2]))
    assert_same(ours, theirs)


def test_one_array_as_two_arguments_has_two_gradients():
    x = sample(4)
    assert_same(jitgrad.grad(lambda a, b: np.sum(a * b * b), argnums=(0, 1))(x, x), (x * x, 2 * x * x))


def test_derivative_leaves_written_arguments_alone():
    check_gradient(add_shifted, sample(12), sample(12, seed=1), compiled=True)


def test_jit_swaps_the_contents_of_its_arguments():
    def f(a, b):
        kept = a.copy()
        a[:] = b
        b[:] = kept
        return kept

    check_value(f, sample(12), sample(12, seed=1), compiled=True)


def test_jit_returns_the_argument_itself():
    def f(x):
        x += 1
        return x

    x = np.zeros(3)
    assert jitgrad.jit(f)(x) is x


def test_results_are_fresh_and_separate():
    g = jitgrad.grad(lambda a, b: np.sum((a + b) ** 2), argnums=(0, 1))
    x = sample(20)
    first = g(x, x)
    first[0][:] = 0
    g(2 * x, x)
    assert_same(first, (np.zeros(20), 4 * x))


def test_constant_result_is_fresh_on_each_call():
    f = jitgrad.jit(lambda: (np.array([1.0, 2.0]), np.array(list(range(20))), np.hanning(30)))
    for result in f():
        result[:] = 0
    assert_same(f(), f.__wrapped__())


@pytest.mark.parametrize("names", ["a, b, c", "c, b, a", "b, a, c"])
def test_names_that_come_to_share_an_array_after_some_iterations(names):
    source = f"""
    def f(x):
        a, b, c, column = x * 2, x * 3, x * 4, np.stack([x, x], 1)[:, 0]
        for _ in range(len(x)):
            {names} = column, {names[:-3]}
        a *= 2
        c += 1
        return b.sum()
    """
    check_right_or_refused(defined(source)["f"], sample(12))
