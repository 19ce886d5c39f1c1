"""The width of BLAS and LAPACK integers follows SciPy's build."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import scipy

from jitgrad.ops.lapack import get_lapack_integer_bits

ILP64_SCRIPT = """
import numpy as np
import scipy.linalg as sl
import scipy.sparse.csgraph  # Cython modules bind to BLAS on import, so they must precede the mock.

import ilp64_mock

ilp64_mock.install_mock()

import pytest
from checks import assert_same, interpreted, sample

import jitgrad
from jitgrad.ops.lapack import get_lapack_integer_bits


def call_every_routine(a, wide):
    spd, hermitian = a @ a.T + np.eye(len(a)), a + 1j * a.T
    solutions = np.linalg.solve(a, a[0]), np.linalg.inv(a), sl.solve_banded((1, 1), a[:3], a[3])
    eigenvalues = np.linalg.eigvalsh(spd), sl.eigvalsh(spd), np.linalg.eigvalsh(hermitian), sl.eigvalsh(hermitian)
    factors = np.linalg.cholesky(spd), sl.lu_factor(a), np.linalg.qr(a), np.linalg.svdvals(a)
    return solutions, eigenvalues, factors, wide @ wide.T


assert get_lapack_integer_bits() == 64
args = sample(10, 10), sample(20, 30)
assert_same(jitgrad.jit(call_every_routine)(*args), call_every_routine(*args))
gradient = jitgrad.grad(lambda a: 2 * np.log(np.diag(np.linalg.cholesky(a @ a.T))).sum())
assert_same(gradient(args[0]), 2 * np.linalg.inv(args[0]).T)
with pytest.raises(np.linalg.LinAlgError):
    gradient(np.zeros((10, 10)))
assert ilp64_mock.called_routines == ilp64_mock.OUTPUT_LENGTHS.keys(), ilp64_mock.called_routines
assert_same(interpreted(jitgrad.jit(call_every_routine), *args), call_every_routine(*args))
"""


@pytest.mark.skipif(get_lapack_integer_bits() == 64, reason="the mock wraps 32-bit routines")
def test_every_routine_with_an_ilp64_scipy(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(ILP64_SCRIPT)
    search_path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"PYTHONPATH": search_path, "JITGRAD_CACHE_DIR": str(tmp_path)}
    process = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    # ctypes prints an exception in a callback, but does not propagate it.
    assert (process.returncode, process.stderr) == (0, "")


def test_the_width_is_read_without_importing_scipy():
    code = "import sys, jitgrad.ops.lapack as lapack; print(lapack.get_lapack_integer_bits(), 'scipy' in sys.modules)"
    is_ilp64 = scipy.show_config("dicts")["Build Dependencies"]["blas"]["cython blas ilp64"]
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["64" if is_ilp64 else "32", "False"]
