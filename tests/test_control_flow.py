"""Loops, branches and early exits: values against NumPy, and gradients against differences."""

import math

import numpy as np
import pytest
from checks import Cases, assert_same, check_both, check_gradient, check_value, differences, sample

import jitgrad

program = Cases()


@program
def recurrence(x):
    state = 0.3
    for value in x:
        state = math.tanh(state * value + 0.5)
    return state


@program
def ranges_with_steps(x):
    total = 0.5
    for i in range(len(x) - 1, -1, -2):
        total = total * x[i] + i
    for i in range(1, len(x), 3):
        total += x[i] * x[i - 1]
    return total


@program
def step_that_depends_on_the_length(x):
    total = 0.0
    for i in range(0, len(x), len(x) // 3 + 1):
        total += x[i] ** 2
    return total


@program
def enumerate_zip_and_reversed(x):
    total = 0.0
    for k, (left, right) in enumerate(zip(x[1:], reversed(x), strict=False), start=2):
        total = 0.5 * total + k * left * right
    return total


@program
def triangular_nest(x):
    total = 0.0
    for i in range(len(x)):
        product = 1.0
        for j in range(i):
            product *= 1 + x[i] * x[j]
        total += product
    return total


@program
def ragged_slices(x):
    y = x.copy()
    for i in range(1, len(x)):
        y[i] = np.tanh(y[i] - np.dot(y[:i], x[:i]))
    return np.sum(y * x)


@program
def chain_of_branches(x):
    total = 1.0
    for value in x:
        if value < -0.5:
            total *= value
        elif -0.5 <= value < 0.4 and not total > 5:
            total += value**2
        else:
            total = np.cos(total + value)
    return total


@program
def continue_and_break(x):
    total = 0.0
    for value in x:
        if value > 0.7:
            continue
        total += value * value
        if total > 1.5:
            break
        total *= 1.1
    return total


@program
def break_leaves_only_the_inner_loop(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(len(x)):
            if x[j] < x[i]:
                break
            total += x[i] * x[j]
        else:
            total += np.exp(x[i])
    return total


@program
def return_from_a_nest(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(i):
            total += abs(x[i] * x[j])
            if total > 0.9:
                return total * x[j]
    return -total


@program
def newton_iteration(x):
    target = 2.0 + np.sum(x * x)
    root = target
    while abs(root * root - target) > 1e-13:
        root = 0.5 * (root + target / root)
    return root


@program
def while_inside_for(x):
    total = 0.0
    for value in x:
        size = 3 + 2 * value
        while size > 0.4:
            size *= 0.6 + 0.1 * value
        total += size
    return total


@program
def endless_loop_with_a_break(x):
    y, steps = x + 2.0, 0
    while True:
        y = 0.5 * y + 0.1 * np.sin(y)
        steps += 1
        if np.sum(y * y) < 0.1:
            break
    return steps * np.sum(y)


@program
def short_circuit_protects_an_index(x):
    i, total = 0, 0.0
    while i < len(x) and x[i] < 0.95:
        total += x[i] * total + x[i]
        i += 1
    return total if i == len(x) or x[i] < 0 else total * x[i]


@program
def loop_variable_outlives_the_loop(x):
    i = -1
    for i in range(len(x)):
        if x[i] < -0.9:
            break
    return np.sum(x[: i + 1] ** 2) + i


@program
def bound_is_read_once(x):
    n, total = len(x), 0.0
    for i in range(n):
        n -= 1
        total += n * x[i]
        i += 5
    return total


@program
def integer_becomes_float(x):
    total = 0
    for value in x:
        total = total * value + 1
    return total * 1.0


@program
def scalar_becomes_array(x):
    state = 0.0
    for _ in range(12):
        state = np.sin(state + x)
    return np.sum(state)


@program
def starts_as_none(x):
    previous, total = None, 0.0
    for value in x:
        if previous is not None:
            total += previous * value
        previous = value
    return total


@program
def first_set_in_the_first_iteration(x):
    total, previous = 0.0, None
    for i in range(len(x)):
        if i == 0:
            product = x[0]
        else:
            product *= previous + x[i]
            total += product
        previous = x[i]
    return total


@program
def halving_weights(x):
    return sum(2**-i * x[i] + (-1) ** i * x[i] ** 2 for i in range(len(x))) + 0.0


@program
def table_indexed_by_a_comparison(x):
    return sum((0.5, 2.0)[bool(value > 0)] * value for value in x) + 0.0


@program
def list_that_is_dead_in_the_arm_that_returns(x):
    items = [np.sum(x)]
    if items[0] < -1.5:
        if x[0] > 0:
            return x[0]
        return x[-1]
    else:
        items.append(np.sum(x * x))
    return np.prod(np.array(items))


@program
def running_best(x):
    best, where = -np.inf, -1
    for i, value in enumerate(x):
        if value > best:
            best, where = value, i
    return best * x[where - 1] if where >= 0 else 0.0


@program
def insertion_sort(x):
    y = x.copy()
    for i in range(1, len(y)):
        j = i
        while j > 0 and y[j - 1] > y[j]:
            y[j - 1], y[j] = y[j], y[j - 1]
            j -= 1
    return np.sum(y * np.arange(len(y)))


@program
def bisection_on_indices(x):
    low, high = 0, len(x)
    while low < high:
        middle = (low + high) // 2
        if x[middle] < 0.1:
            low = middle + 1
        else:
            high = middle
    return np.sum(x[:low] ** 2) - np.sum(x[low:])


@program
def dynamic_programme(x):
    table = np.zeros((len(x) + 1, len(x) + 1))
    for i in range(1, len(x) + 1):
        for j in range(1, len(x) + 1):
            table[i, j] = (x[i - 1] - 0.9 * x[-j]) ** 2 + max(table[i - 1, j], 0.7 * table[i, j - 1])
    return table[-1, -1]


@program
def trajectory_in_a_list(x):
    states = [x]
    for _ in range(20):
        states.append(states[-1] - 0.1 * np.sin(states[-1]))
    return np.sum(np.array(states) ** 2)


@program
def list_that_grows_under_a_branch(x):
    kept = [0.5]
    for value in x:
        if value > 0:
            kept.append(value * kept[-1])
    return sum(kept) / len(kept)


@program
def same_item_appended_under_a_branch(x):
    items = [np.sum(x)]
    for value in x:
        if value > 0:
            items.append(items[0])
    return np.sum(np.sin(np.array(items)))


@program
def comprehensions(x):
    pairs = [a * b for a in x for b in x if a > b]
    return sum(pairs) + sum(value**3 for value in x)


@program
def arms_of_different_lengths(x):
    part = x[1:] if np.sum(x) > 0 else x[::2]
    return np.sum(part**2) * len(part)


@program
def state_in_a_tuple_and_a_dict(x):
    pair, named = (0.1, 0.2), {"total": 0.0}
    for value in x:
        pair = (pair[1], np.sin(pair[0] + value))
        named["total"] += pair[0] * pair[1]
    return named["total"]


@program
def blocks_with_a_short_last_one(x):
    total = 0.0
    for start in range(0, len(x), 4):
        total += np.sum(x[start : start + 4]) ** 2
    return total


@program
def halving_array(x):
    while len(x) > 1:
        half = len(x) // 2
        x = x[:half] * x[half : 2 * half] + 1
    return np.sum(x)


@program.each
@pytest.mark.parametrize("length", [0, 1, 4, 11])
def test_program(f, length):
    check_gradient(f, sample(length))


@pytest.mark.parametrize("f", [triangular_nest, return_from_a_nest, while_inside_for, list_that_grows_under_a_branch])
def test_one_kernel_follows_every_path(f):
    g = jitgrad.value_and_grad(f)
    for length in range(9, 15):
        x = sample(length, seed=length)
        value, gradient = g(x)
        assert_same(value, f(x))
        np.testing.assert_allclose(gradient, differences(f, x), rtol=1e-5, atol=1e-7)
    assert g.cache_info().traces == 1


def test_sparse_rows_with_bounds_from_data():
    def f(values, starts, columns):
        total = 0.0
        for row in range(len(starts) - 1):
            product = 1.0
            for k in range(starts[row], starts[row + 1]):
                product *= values[k] + columns[k]
            total += product
        return total

    check_both(f, sample(10), np.array([0, 3, 3, 9, 10], np.int32), np.arange(10) % 3, compiled=True)


@pytest.mark.parametrize("steps", [-3, 0, 1, 2, 30])
def test_trip_count_from_an_argument(steps):
    def f(x, steps):
        for _ in range(steps):
            x = np.cos(x)
        return np.sum(x)

    check_both(f, sample(3), steps)


def test_tape_of_a_while_loop_grows_and_is_reused():
    def f(rate, limit):
        size = 1.0
        while size < limit:
            size *= rate
        return size

    g = jitgrad.grad(f)
    for limit in (1.0015, 1e30, 0.5, 2.0):
        steps = max(math.ceil(math.log(limit, 1.001)), 0)
        assert g(1.001, limit) == pytest.approx(steps * 1.001 ** (steps - 1), rel=1e-10)


def test_recursion_of_fixed_depth():
    def power(x, n):
        return 1.0 if n == 0 else x * power(x, n - 1)

    check_both(lambda x: np.sum(power(x, 5)), sample(3))


def test_array_written_in_only_one_arm():
    def f(x, out):
        if x[0] > 0:
            out[1:] = x[:-1]
        return out.sum()

    for sign in (1, -1):
        check_value(f, sign * sample(10), np.ones(10))


@pytest.mark.parametrize("level", [0.3, 9.0])
def test_a_search_returns_the_row_that_it_finds(level):
    def first_row_above(x):
        for i in range(len(x)):
            if x[i, 1] > level:
                return x[i]
        return 2 * x[0]

    def after_a_branch(x):
        if x[0, 0] < level:
            return x[np.argmax(x[:, 0])]
        return x[-1] ** 2

    check_both(lambda x: np.sum(first_row_above(x) * after_a_branch(x)), sample(12, 3))
