"""Calls from compiled code, which may not hold the GIL. Compiled by Numba as `support` is, when first needed."""

# ruff: noqa: F821
# mypy: disable-error-code="name-defined"


def overlap(first: int, first_size: int, second: int, second_size: int) -> int:
    return max(first, second) < min(first + first_size, second + second_size)


def new_array(work: int, value: int, size: int, rank: int, shape: int) -> int:
    """Fill in a result, given the size of an item. Gives the address of its data, or 0 if there is no room."""
    for axis in range(rank):  # An invalid shape is reported by the kernel's own check.
        extent = max(peek(shape, axis), 0)
        poke(value, VALUE_SHAPE + axis, extent)
        size = select(size > 2**60 // max(extent, 1), 2**60, size * extent)
    poke(value, 0, new_block(max(size, 1)))
    if peek(value, 0) == 0:
        poke(work, FAILURE_VALUES, size)
        poke(work, FAILURE_VALUES + 1, 0)
    return peek(value, 0)


def copy_result(work: int, value: int, size: int, rank: int, reported: int) -> int:
    """Fill in a result from a scalar, or from a buffer that is reported as its address and shape. Gives a status."""
    if rank == 0:
        memcpy(value, reported, size)
        return 0
    if new_array(work, value, size, rank, reported + 8) == 0:
        return OUT_OF_MEMORY
    for axis in range(rank):
        size *= peek(value, VALUE_SHAPE + axis)
    memcpy(peek(value, 0), peek(reported, 0), size)
    return 0


def ask_python(handler: int, first: int, second: int) -> int:
    """The handler of a site or a binding raises an error, or sees to it that another try gets further."""
    word = symbol("dtype_int64")
    answer = call_host(handler, spill((2, 0, word, 0, first, word, 0, second)))
    return select(answer == 0, PYTHON_ERROR, TRY_AGAIN)


def run_binding(binding: int, arguments: int, returned: int) -> int:
    environment = peek(binding, ENVIRONMENT)
    work = take_workspace(environment)
    if work == 0:
        return ask_python(peek(binding, HANDLER), arguments, 0)
    status = call_address(peek(binding, ENTRY), binding, arguments, returned, work)
    is_short = status == OUT_OF_MEMORY
    if status != 0 and status != NO_MATCH:
        status = record_failure(work, status)
        if status != PYTHON_ERROR:
            status = ask_python(peek(binding, HANDLER), arguments, work)
    return_workspace(environment, work)
    if is_short:  # Make room for the next attempt.
        return_workspace(environment, 0)
    return status


def advance_epoch(state: int) -> int:
    """The interpreter calls this as a pending call, as soon as any thread runs Python code."""
    poke(state, IS_WATCHING, 0)
    poke(state, EPOCH_THREAD, PyThread_get_thread_ident())
    atomic_add(state, EPOCH, 1)
    return 0


def refresh_site(site: int) -> int:
    """Have Python re-evaluate the guards of `site`, and then watch for Python code to run. Return a status."""
    state, token, status = symbol("call_state"), acquire_gil(), int64(TRY_AGAIN)
    if peek(site, VALID_EPOCH) != peek(state, EPOCH) or peek(site, READS_COPIES) != 0:
        status = ask_python(peek(site, EPOCH_HANDLER), peek(state, EPOCH), 0)
        if atomic_swap(state, IS_WATCHING, 1) == 0:
            # Unlike the public function, this one is not limited to the main thread.
            if int32(_PyEval_AddPendingCall(PyInterpreterState_Get(), function_address("advance_epoch", 1), state, 0)):
                advance_epoch(state)  # The queue is full.
    release_gil(token)
    return status


def call_site(site: int, arguments: int, returned: int, is_checked: int) -> int:
    """Return 0, or else leave a Python error set.

    `is_checked` is the address of a flag of the running caller. Once that is set, only Python code on the caller's
    own thread causes another refresh: other threads run concurrently, and would make it wait for the GIL.
    """
    state, status = symbol("call_state"), int64(TRY_AGAIN)
    if peek(site, READS_COPIES) != 0 or (
        atomic_load(site, VALID_EPOCH) != atomic_load(state, EPOCH)
        and (peek(is_checked, 0) == 0 or peek(state, EPOCH_THREAD) == PyThread_get_thread_ident())
    ):
        status = refresh_site(site)
    poke(is_checked, 0, 1)
    while status == TRY_AGAIN:
        atomic_add(site, ACTIVE_CALLS, 1)
        binding = newest = atomic_load(site, NEXT_BINDING)
        status = int64(NO_MATCH)
        while binding != 0 and status == NO_MATCH:
            status = run_binding(binding, arguments, returned)
            binding = peek(binding, NEXT_BINDING)
        atomic_add(site, ACTIVE_CALLS, -1)
        if status == NO_MATCH:
            status = ask_python(peek(site, HANDLER), arguments, newest)
    return status


def begin_parallel_region() -> int:
    """Return the argument for `end_parallel_region`."""
    atomic_add(symbol("call_state"), REGION_COUNT, 1)
    return atomic_load(symbol("call_state"), WORKER_ERROR_COUNT)


def end_parallel_region(error_count: int) -> int:
    """Set the last error of a worker thread on this thread, if there has been one since `begin_parallel_region`."""
    state = symbol("call_state")
    if atomic_load(state, WORKER_ERROR_COUNT) == error_count:
        return atomic_add(state, REGION_COUNT, -1)
    token = acquire_gil()
    if PyErr_Occurred() == 0:
        Py_IncRef(peek(state, WORKER_ERROR))
        PyErr_SetRaisedException(peek(state, WORKER_ERROR))
    if atomic_add(state, REGION_COUNT, -1) == 1:
        discard(atomic_swap(state, WORKER_ERROR, 0))
    return release_gil(token)


def is_error_set() -> int:
    token = acquire_gil()
    is_set = PyErr_Occurred() != 0
    release_gil(token)
    return is_set
