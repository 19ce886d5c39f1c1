"""Memory layouts that generated code, the support library and Python all rely on. Offsets are in 64-bit words."""

import sys

# A workspace has a header, then a slot per heap buffer. It is followed by one workspace per chunk.
# SIBLINGS counts the other chunks of the same loop.
STATUS, FAILURE_VALUES, FAILURE_END = 0, 1, 24
SIBLINGS, BLAS_AWAKE, LEASE, LEASED_BITS = 24, 25, 26, 27
# OWNER is the first workspace, and only that has the following words. ALLOCATED_BYTES includes the chunks' slots.
# ACTED says that the call cannot be repeated unseen. INTERRUPTED says that Python code has raised an error.
OWNER, ALLOCATED_BYTES, BUDGET, ACTED, INTERRUPTED = range(28, 33)
# KERNEL_STATE is the address of the environment's words. APPLIED_LIMIT is the limit that an allocation exceeded.
KERNEL_STATE, IS_LIMIT_CURRENT, APPLIED_LIMIT, CALL_COUNT, HEADER_WORDS = range(33, 38)
LARGE_WORKSPACE_BYTES = 2**24
SLOT_DATA, SLOT_CAPACITY, SLOT_BLOCK, SLOT_WORDS = 0, 1, 2, 3
CHUNK_LIMIT = 128
FUEL = 2**16  # Iterations between looks at the clock, to see whether it is time to look for Ctrl-C.
OUT_OF_MEMORY, TOO_LARGE_FOR_BLAS, PYTHON_ERROR = -1, -2, -3  # Positive statuses are the codes of failed checks.
NO_MATCH, OVERLAP, TRY_AGAIN = -4, -5, -6  # Only in a call from compiled code.

# What a kernel keeps between calls.
IDLE_WORKSPACE, WORKSPACE_WORDS, WORKSPACE_COPIES, MEMORY_LIMIT, BUDGET_DIVISOR = range(5)
GROWTH_HANDLER, IS_RECENTLY_USED, ENVIRONMENT_WORDS = range(5, 8)

# A place in compiled code that calls a function has a chain of bindings, the newest first, each to one kernel.
# Both have a HANDLER, in Python. After its header, a binding has the values that its trace read from outside.
NEXT_BINDING, HANDLER, ENTRY, ENVIRONMENT, BINDING_WORDS = range(5)
EPOCH_HANDLER, VALID_EPOCH, READS_COPIES, ACTIVE_CALLS, SITE_WORDS = 2, 3, 4, 16, 24
# The state of all sites. EPOCH advances when Python code runs, on EPOCH_THREAD, while IS_WATCHING is set.
# WORKER_ERROR is the last exception on a thread that Python does not know, and REGION_COUNT the open parallel loops.
EPOCH, EPOCH_THREAD, IS_WATCHING, WORKER_ERROR, WORKER_ERROR_COUNT, REGION_COUNT, CALL_STATE_WORDS = range(7)
# There, a value is a number in the first words, or else the address of an array's data; and from here on, its shape.
VALUE_SHAPE = 2

# The thread pool. Words that different threads write are on different cache lines.
THREADS, STARTED, BUSY, JOB_FUNCTION, JOB_FRAME, JOB_WORKSPACE, JOB_WORDS, JOB_CHUNKS = range(8)
MAIN_THREAD, LAST_POLL, UNCLAIMED, FINISHED, WORKERS = 8, 9, 16, 32, 48
WORKER_LOCK, WORKER_ASLEEP, WORKER_WORDS = 0, 1, 8
POOL_WORDS = WORKERS + WORKER_WORDS * CHUNK_LIMIT

# A matrix product C = A @ B. UNIT and NOUGHT point to 1 and 0; it is added to C if ADDS, and cut into PARTS.
ROUTINE, UNIT, NOUGHT, A_DATA, B_DATA, C_DATA, A_LEAD, B_LEAD, C_LEAD, ROWS, COLUMNS, DEPTH = range(12)
A_FLIPPED, B_FLIPPED, ADDS, ITEM_SIZE, PARTS = range(12, 17)

# CPython's and NumPy 2's public structs.
_HEAD = object.__basicsize__ // 8
OBJECT_TYPE, SCALAR_VALUE = _HEAD - 1, _HEAD
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, ARRAY_DTYPE, ARRAY_FLAGS = (_HEAD + k for k in (0, 1, 2, 5, 6))
DTYPE_KIND, DTYPE_SIZE = _HEAD + 1, _HEAD + 3
CONTIGUOUS_AND_ALIGNED = 0x101
FOREIGN_BYTE_ORDER = ord(">" if sys.byteorder == "little" else "<")
