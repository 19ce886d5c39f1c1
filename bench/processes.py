"""Run a job in a process of its own, so that thread pools, caches and peaks of memory do not disturb each other."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

PATIENCE = 600  # seconds


def prepare_child(cache):
    os.environ["JITGRAD_CACHE_DIR"] = cache
    # Or a checkout would be parsed anew at each start, unlike an installed package.
    sys.dont_write_bytecode = False
    faulthandler.dump_traceback_later(PATIENCE, exit=True)


def apart(job, *args, cache=None):
    """jitgrad's disk cache is the folder `cache`, or else an empty one."""
    # A forced BLAS core type would slow down whichever side calls OpenBLAS.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as empty:
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn, prepare_child, (str(cache or empty),)) as process:
            return process.submit(job, *args).result()
