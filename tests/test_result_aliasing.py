"""Results share memory with each other and with the arguments exactly as they do in NumPy."""

import copy
import itertools

import numpy as np
import pytest
from checks import Cases, assert_same, defined, interpreted, leaves, run, sample
from random_programs import arguments_for, create_aliasing_source
from test_random_programs import SEEDS

import jitgrad


def assert_same_aliasing(f, create_arguments, call):
    """Write a distinct value through each result in turn, and compare all results and arguments after each write."""
    expected_args, actual_args = create_arguments(), create_arguments()
    expected, actual = leaves(f(*expected_args)), leaves(call(jitgrad.jit(f), *actual_args))
    assert_same(actual, expected, scale=100)
    for value, pair in enumerate(zip(actual, expected, strict=True)):
        if isinstance(pair[1], np.ndarray) and pair[1].flags.writeable:
            for array in pair:
                array[...] = 100 * value + np.arange(array.size).reshape(array.shape)
            assert_same((actual, actual_args), (expected, expected_args), scale=100)


programs = Cases()


@programs
def return_state_and_its_parts(m):
    state = m * 2
    return state, state[:2], state[::-1, 1], state.T, {"row": state[int(m[0, 0] > 0)]}


@programs
def return_overlapping_parts_only(m):
    state = np.sin(m[:, 0])
    return state[1:], state[:-1], state[:0]


@programs
def return_views_of_the_argument(m):
    return m[:, 1], m[::-2, 2:5], m.T, m[3, ::-1][:, None], np.broadcast_to(m[0], (4, m.shape[1]))


@programs
def return_views_that_depend_on_strides(m):
    return m.T.reshape(-1)[2:], m.reshape(-1), m[::2].ravel(), np.ascontiguousarray(m)


@programs
def return_parts_of_a_complex_array(m):
    z = m + 1j
    return z, z.real, z[1].imag


@programs
def return_the_argument_on_one_path(m):
    return m[:, 0] if m[0, 0] > 0 else m[:, 0] + 1


@programs
def return_one_of_two_results(m):
    first, second = m[0] + 1, m[1] + 1
    return first, second, (first if m[0, 0] > 0 else second)[::2]


@programs
def return_the_argument_if_a_loop_does_not_run(m):
    while m[0, 0] > 0:
        m = m - 1
    return m


@programs
def return_arrays_that_a_branch_allocates(m):
    if m[0, 0] > 0:
        state = m[0] * 3
        forward, backward = state[1:], state[::-1]
    else:
        forward, backward = m[0, 1:] * 2, m[0] * 2
    return forward, backward


@programs
def return_the_best_and_the_last_iterate(m):
    best = latest = m[0] * 0
    for row in m:
        latest = np.sin(row + latest)
        if row[0] * m[0, 0] > 0:
            best = latest
    return best, latest


LAYOUTS = {
    "C": np.copy,
    "Fortran": np.asfortranarray,
    "strided": lambda m: np.repeat(m, 2, axis=1)[::-1, ::2],
    "big-endian": lambda m: m.astype(">f8"),
}


@programs.each
@pytest.mark.parametrize("layout", LAYOUTS)
def test_writes_through_results_are_shared(f, layout):
    if layout == "big-endian" and f is not return_views_of_the_argument:
        layout = "C"
    for seed, sign in itertools.product((0, 1), (1, -1)):
        is_compiled = layout == "Fortran"
        assert_same_aliasing(
            f,
            lambda seed=seed, sign=sign: [LAYOUTS[layout](sign * sample(10, 12, seed=seed))],
            lambda *args, is_compiled=is_compiled: run(*args, compiled=is_compiled),
        )


def test_ravel_of_a_fortran_ordered_result_is_a_copy():
    def scale_transpose(x):
        scaled = x.T * 2
        return scaled, scaled.ravel(), scaled.reshape(-1)

    assert_same_aliasing(scale_transpose, lambda: [sample(10, 12)], lambda f, x: f(x))


def test_auxiliary_results_share_memory_but_not_with_the_arguments():
    def compute_loss(x):
        state = x * 2
        return state.sum(), (state, state[:2], x)

    x = sample(12)
    _, (state, head, copied) = jitgrad.grad(compute_loss, has_aux=True)(x)
    assert np.shares_memory(state, head) and not np.shares_memory(copied, x)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_alias_as_in_numpy(seed):
    print(source := create_aliasing_source(seed))
    f = defined(source)["program"]
    for shape in ((5, 3), (12, 4)):
        args = arguments_for(seed, *shape)
        assert_same_aliasing(f, lambda args=args: copy.deepcopy(args), interpreted)
