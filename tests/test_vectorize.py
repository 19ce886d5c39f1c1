"""`np.vectorize` takes its dtype from the first element's result."""

import numpy as np
import pytest
from checks import check_value

import jitgrad


@pytest.mark.parametrize("function", [lambda x: 0 if x < 0 else x, lambda x: False if x < 0 else int(x) + 2])
def test_a_result_type_that_depends_on_the_path(function):
    check_value(lambda x: np.vectorize(function)(x), np.array([1.5, -1]))
    check_value(lambda x: np.vectorize(function, otypes=[float])(x), np.array([-1, 1.5]))
    with pytest.raises(jitgrad.TraceError, match=r"(?s)test_vectorize.py.*otypes"):
        jitgrad.jit(lambda x: np.vectorize(function)(x))(np.array([-1, 1.5]))


def test_a_single_result_type_needs_no_otypes():
    check_value(lambda x: np.vectorize(lambda x: 0.0 if x < 0 else x)(x), np.array([-1, 1.5]))
