"""The run-time support that kernels call: workspaces, NumPy objects and the thread pool.

These functions are compiled by Numba, once, and never run as Python. Every argument and result is a
64-bit word, and `build` supplies the names that they use.
"""

# ruff: noqa: F821
# mypy: disable-error-code="name-defined"

import sys

SPINS_BEFORE_SLEEP = 10_000
SPINS_BEFORE_YIELD = 512  # Lets a thread with work run, if the cores are oversubscribed.
CHUNKS_PER_THREAD = 8
POLL_INTERVAL = 10**8  # Nanoseconds. Taking the GIL may mean waiting for it.
HAS_HUGE_PAGES, HUGE_PAGES_FROM, MADV_HUGEPAGE = sys.platform == "linux", 2**22, 14
THREAD_ID_MASK = 2**32 - 1 if sys.platform == "win32" else -1  # It is a C long.
RETAINED_CALL_COUNT = 256  # Reallocating a large workspace this rarely costs about 1% of the time.


def new_block(size: int) -> int:
    block = malloc(size)
    # As NumPy does. Reading a long tape backwards waits on page tables.
    if HAS_HUGE_PAGES and block != 0 and size >= HUGE_PAGES_FROM:
        madvise((block + 4095) & -4096, size - 4096, MADV_HUGEPAGE)
    return block


def update_memory_limit(owner: int, allocated_bytes: int, required_bytes: int) -> int:
    """Have Python measure the limit, once per call, if `required_bytes` is large or exceeds the current limit.

    Only the calling thread does this, since it may hold the GIL while it waits for the pool.
    """
    state, word = peek(owner, KERNEL_STATE), symbol("dtype_int64")
    if peek(owner, IS_LIMIT_CURRENT) == 0 and required_bytes > min(LARGE_WORKSPACE_BYTES, peek(state, MEMORY_LIMIT)):
        poke(owner, IS_LIMIT_CURRENT, required_bytes > LARGE_WORKSPACE_BYTES)
        frame = spill((3, 0, word, 0, state, word, 0, allocated_bytes, word, 0, required_bytes))
        if peek(owner, INTERRUPTED) == 0 and call_host(peek(state, GROWTH_HANDLER), frame) == 0:
            atomic_add(owner, INTERRUPTED, 1)
    return peek(owner, INTERRUPTED)


def resize(work: int, slot: int, size: int, keep: int) -> int:
    """Give a slot room for `size` bytes on a cache line. If `keep`, with its contents and room to spare."""
    if size < 0 or size > 2**60:
        return 0
    size += size * keep
    owner = peek(work, OWNER)
    if keep == 0:
        atomic_add(owner, ALLOCATED_BYTES, -peek(slot, SLOT_CAPACITY))
        free(peek(slot, SLOT_BLOCK))
        poke(slot, SLOT_BLOCK, 0)
        poke(slot, SLOT_CAPACITY, 0)
    allocated_bytes = atomic_add(owner, ALLOCATED_BYTES, size + 64 - peek(slot, SLOT_CAPACITY))
    if work == owner and update_memory_limit(owner, allocated_bytes, allocated_bytes + size) != 0:
        return 0
    limit = peek(peek(owner, KERNEL_STATE), MEMORY_LIMIT)
    if allocated_bytes + size > limit:
        poke(owner, APPLIED_LIMIT, limit)
        return 0
    block = new_block(size + 128)
    if block == 0:
        return 0
    data = (block + 63) & -64
    memcpy(data, peek(slot, SLOT_DATA), peek(slot, SLOT_CAPACITY))
    free(peek(slot, SLOT_BLOCK))
    poke(slot, SLOT_BLOCK, block)
    poke(slot, SLOT_DATA, data)
    poke(slot, SLOT_CAPACITY, size + 64)
    return data


def take_workspace(environment: int) -> int:
    """A call that finds the workspace in use gets a new one, as does one that finds it large and old."""
    state = peek(environment, ARRAY_DATA)
    work = atomic_swap(state, IDLE_WORKSPACE, 0)
    if work != 0 and peek(work, ALLOCATED_BYTES) > LARGE_WORKSPACE_BYTES:
        poke(state, IS_RECENTLY_USED, 1)
        if atomic_add(work, CALL_COUNT, 1) >= RETAINED_CALL_COUNT:
            work = free_workspace(state, work)
    if work == 0:
        work = calloc(peek(state, WORKSPACE_WORDS) * peek(state, WORKSPACE_COPIES), 8)
        if work == 0:
            return 0
        poke(work, OWNER, work)
        poke(work, KERNEL_STATE, state)
    if peek(state, BUDGET_DIVISOR) > 1:
        poke(work, BUDGET, peek(state, MEMORY_LIMIT) // peek(state, BUDGET_DIVISOR))
    poke(work, ACTED, 0)
    poke(work, IS_LIMIT_CURRENT, 0)
    poke(work, BLAS_AWAKE, peek(work, BLAS_AWAKE) // 2)
    return work


def free_workspace(state: int, work: int) -> int:
    words = peek(state, WORKSPACE_WORDS)
    for copy in range(peek(state, WORKSPACE_COPIES)):
        for slot in range((words - HEADER_WORDS) // SLOT_WORDS):
            free(peek(work, copy * words + HEADER_WORDS + slot * SLOT_WORDS + SLOT_BLOCK))
    free(work)
    return 0


def return_workspace(environment: int, work: int) -> int:
    """Keep this one for the next call, and free any other."""
    state = peek(environment, ARRAY_DATA)
    other = atomic_swap(state, IDLE_WORKSPACE, work)
    return free_workspace(state, other) if other != 0 else 0


def no_match() -> int:
    return PyBytes_FromStringAndSize(0, 0)


def discard(thing: int) -> int:
    Py_DecRef(thing)
    return 0


def no_workspace(returned: int) -> int:
    discard(returned)
    return PyErr_NoMemory()


def record_failure(work: int, status: int) -> int:
    status = select(peek(work, INTERRUPTED) != 0, PYTHON_ERROR, status)
    poke(work, INTERRUPTED, 0)
    poke(work, STATUS, status)
    return status


def failed(environment: int, work: int, status: int, returned: int) -> int:
    report = 0 if record_failure(work, status) == PYTHON_ERROR else PyBytes_FromStringAndSize(work, 8 * HEADER_WORDS)
    return_workspace(environment, work)
    if status == OUT_OF_MEMORY:  # Make room for the next attempt.
        return_workspace(environment, 0)
    discard(returned)
    return report


def is_int64(thing: int) -> int:
    if peek(thing, OBJECT_TYPE) != symbol("python_int64"):
        return 0
    overflow = spill((0,))
    PyLong_AsLongLongAndOverflow(thing, overflow)
    return peek(overflow, 0) == 0


def is_array(thing: int, dtype: int, rank: int) -> int:
    """Whether it is a plain, aligned, C-contiguous array of this rank and dtype, in native byte order."""
    if peek(thing, OBJECT_TYPE) != symbol("ndarray"):
        return 0
    actual = peek(thing, ARRAY_DTYPE)
    kind, wanted = actual + 8 * DTYPE_KIND, dtype + 8 * DTYPE_KIND
    return (
        (peek_as(int32, thing + 8 * ARRAY_RANK) == rank)
        & (peek_as(int32, thing + 8 * ARRAY_FLAGS) & CONTIGUOUS_AND_ALIGNED == CONTIGUOUS_AND_ALIGNED)
        & (peek_as(uint8, kind) == peek_as(uint8, wanted))
        & (peek_as(uint8, kind + 2) != FOREIGN_BYTE_ORDER)
        & (peek(actual, DTYPE_SIZE) == peek(dtype, DTYPE_SIZE))
    )


def add_array(returned: int, k: int, dtype: int, rank: int, shape: int) -> int:
    """Put a new array in the tuple, and give the address of its data, or 0 with a Python error set."""
    for axis in range(rank):  # An invalid shape is reported by the kernel's own check.
        poke(shape, axis, max(peek(shape, axis), 0))
    Py_IncRef(dtype)
    array = PyArray_NewFromDescr(symbol("ndarray"), dtype, rank, shape, 0, 0, 0, 0)
    if array == 0:
        return 0
    PyTuple_SetItem(returned, k, array)
    return peek(array, ARRAY_DATA)


def add_result(returned: int, k: int, dtype: int, rank: int, reported: int, as_array: int) -> int:
    """Put in the tuple a scalar, or a copy of a buffer that is reported as its address and shape."""
    if returned == 0:
        return 0
    if as_array == 0:
        PyTuple_SetItem(returned, k, PyArray_Scalar(reported, dtype, 0))
        return returned
    data, size = add_array(returned, k, dtype, rank, reported + 8), peek(dtype, DTYPE_SIZE)
    if data == 0:
        return discard(returned)
    for axis in range(rank):
        size *= peek(reported, 1 + axis)
    memcpy(data, peek(reported, 0) if rank != 0 else reported, size)
    return returned


def acquire_gil() -> int:
    """Return a token for `release_gil`. Its second bit says that the thread's state is only temporary."""
    is_temporary = PyGILState_GetThisThreadState() == 0
    return (PyGILState_Ensure() & 1) + 2 * is_temporary


def release_gil(token: int) -> int:
    """An error that would be deleted with a temporary thread state is saved for `end_parallel_region`."""
    if token & 2 != 0 and PyErr_Occurred() != 0:
        state = symbol("call_state")
        discard(atomic_swap(state, WORKER_ERROR, PyErr_GetRaisedException()))
        atomic_add(state, WORKER_ERROR_COUNT, 1)
    PyGILState_Release(token & 1)
    return 0


def call_host(function: int, frame: int) -> int:
    """Gives 0 if Python raises an error.

    The frame has the numbers of operands and of results, then each operand's dtype and rank and what
    `add_result` needs, then each result's address and size.
    """
    token = acquire_gil()
    # An earlier iteration of a Numba parallel loop may have failed on this thread.
    operands, entry = PyTuple_New(peek(frame, 0)) if PyErr_Occurred() == 0 else 0, frame + 16
    for k in range(peek(frame, 0)):
        operands = add_result(operands, k, peek(entry, 0), peek(entry, 1), entry + 16, peek(entry, 1))
        entry += 8 * (3 + peek(entry, 1))
    results = PyObject_CallObject(function, operands) if operands != 0 else 0
    for k in range(peek(frame, 1) if results != 0 else 0):
        memcpy(peek(entry, 2 * k), peek(PyTuple_GetItem(results, k), ARRAY_DATA), peek(entry, 2 * k + 1))
    discard(operands)
    discard(results)
    release_gil(token)
    return results


def switch_lease(work: int, lease: int) -> int:
    """Unlock the bit generator that the kernel holds, and lock that of `lease` unless it is 0. Gives 0 on an error.

    A lease is a list that starts with the lock's `acquire` and `release`, and the generator's capsule. A kernel
    holds one lock at most, and none while Python code runs, so it cannot be part of a deadlock.
    """
    if peek(work, LEASE) == lease:
        return 1
    thread, done = PyGILState_Ensure(), 1
    if peek(work, LEASE) != 0:
        error = PyErr_GetRaisedException()  # Python must not be called while a KeyboardInterrupt is set.
        discard(PyObject_CallObject(PyList_GetItem(peek(work, LEASE), 1), 0))
        if error != 0:
            PyErr_SetRaisedException(error)
    if lease != 0:
        done, capsule = PyObject_CallObject(PyList_GetItem(lease, 0), 0), PyList_GetItem(lease, 2)
        discard(done)
        poke(work, LEASED_BITS, PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)))
    poke(work, LEASE, lease if done != 0 else 0)
    PyGILState_Release(thread)
    return done


def is_interrupted(work: int) -> int:
    """Now and then, the main thread runs Python's signal handlers. If one raises an error, every thread is to stop."""
    pool, owner, now = symbol("pool"), peek(work, OWNER), spill((0,))
    if atomic_load(owner, INTERRUPTED) == 0 and PyThread_get_thread_ident() & THREAD_ID_MASK == peek(pool, MAIN_THREAD):
        PyTime_MonotonicRaw(now)
        if peek(now, 0) > peek(pool, LAST_POLL) + POLL_INTERVAL:
            poke(pool, LAST_POLL, peek(now, 0))
            thread = PyGILState_Ensure()
            atomic_add(owner, INTERRUPTED, PyErr_CheckSignals() & 1)
            PyGILState_Release(thread)
    return atomic_load(owner, INTERRUPTED)


def chunk_count(most: int, cheap: int) -> int:
    """More chunks than threads only even out the load, so there are no more of them than come `cheap`."""
    threads = peek(symbol("pool"), THREADS)
    if most < 2 or threads < 2:
        return 1
    most = min(min(most, max(cheap, threads)), min(CHUNKS_PER_THREAD * threads, CHUNK_LIMIT))
    return most - most % threads if most > threads else most


def run_chunk(function: int, frame: int, chunk: int, chunks: int, work: int, words: int) -> int:
    own = work + 8 * words * (chunk + 1)
    poke(own, OWNER, work)
    poke(own, SIBLINGS, chunks - 1)
    poke(own, STATUS, call_address(function, frame, chunk, own))
    return 0


def claim_chunk(from_end: int) -> int:
    """Run one chunk of the current job, if any is left. The job cannot end while a chunk is claimed.

    The caller works from the front and the pool from the end, so that data tends to stay with its core.
    """
    pool = symbol("pool")
    span = atomic_load(pool, UNCLAIMED)
    first, end = span >> 32, span & 0xFFFFFFFF
    if first == end:
        return 0
    if compare_exchange(pool, UNCLAIMED, span, span - 1 if from_end else span + 2**32):
        chunk = end - 1 if from_end else first
        function, frame, chunks = peek(pool, JOB_FUNCTION), peek(pool, JOB_FRAME), peek(pool, JOB_CHUNKS)
        run_chunk(function, frame, chunk, chunks, peek(pool, JOB_WORKSPACE), peek(pool, JOB_WORDS))
        atomic_add(pool, FINISHED, 1)
    return 1


def spin_once(spin_count: int) -> int:
    pause()
    return sched_yield() if spin_count % SPINS_BEFORE_YIELD == SPINS_BEFORE_YIELD - 1 else 0


def serve(worker: int) -> int:
    """A worker's life. It spins for a while between jobs, since waking takes tens of microseconds."""
    idle = 0
    while idle >= 0:
        idle = 0 if claim_chunk(1) != 0 else idle + 1
        spin_once(idle)
        if idle > SPINS_BEFORE_SLEEP:
            atomic_add(worker, WORKER_ASLEEP, 1)
            PyThread_acquire_lock(peek(worker, WORKER_LOCK), 1)
            idle = 0
    return 0


def rouse_workers() -> int:
    pool = symbol("pool")
    for k in range(peek(pool, THREADS) - 1):
        worker = pool + 8 * (WORKERS + WORKER_WORDS * k)
        if k == peek(pool, STARTED):
            poke(worker, WORKER_LOCK, PyThread_allocate_lock())
            PyThread_acquire_lock(peek(worker, WORKER_LOCK), 1)
            PyThread_start_new_thread(function_address("serve", 1), worker)
            poke(pool, STARTED, k + 1)
        elif compare_exchange(worker, WORKER_ASLEEP, 1, 0):
            PyThread_release_lock(peek(worker, WORKER_LOCK))
    return 0


def run_chunks(function: int, frame: int, chunks: int, work: int, words: int, can_be_endless: int) -> int:
    """Gives the status of the first chunk that fails. If the pool is busy, this thread runs them all."""
    pool, allocated_bytes = symbol("pool"), peek(work, ALLOCATED_BYTES)
    if chunks > 1 and peek(work, BLAS_AWAKE) == 0 and compare_exchange(pool, BUSY, 0, 1):
        poke(pool, JOB_FUNCTION, function)
        poke(pool, JOB_FRAME, frame)
        poke(pool, JOB_WORKSPACE, work)
        poke(pool, JOB_WORDS, words)
        poke(pool, JOB_CHUNKS, chunks)
        poke(pool, FINISHED, 0)
        atomic_add(pool, UNCLAIMED, chunks - peek(pool, UNCLAIMED))
        rouse_workers()
        idle = 0
        while atomic_load(pool, FINISHED) < chunks:
            idle = 0 if claim_chunk(0) != 0 else idle + 1
            spin_once(idle)
            if idle > SPINS_BEFORE_SLEEP and can_be_endless != 0:
                is_interrupted(work)
        atomic_add(pool, BUSY, -1)
    else:
        for chunk in range(chunks):
            run_chunk(function, frame, chunk, chunks, work, words)
    if can_be_endless != 0 and peek(work, ALLOCATED_BYTES) > allocated_bytes:
        update_memory_limit(work, allocated_bytes, peek(work, ALLOCATED_BYTES))
    for chunk in range(chunks):
        own = work + 8 * words * (chunk + 1)
        if peek(own, STATUS) != 0:
            memcpy(work, own, 8 * FAILURE_END)
            return peek(own, STATUS)
    return PYTHON_ERROR * peek(peek(work, OWNER), INTERRUPTED) * can_be_endless
