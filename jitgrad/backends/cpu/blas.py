"""Matrix products at run time. Compiled by Numba as `support` is, when a kernel first needs it.

A large product goes to BLAS whole, and BLAS threads it. Its threads then spin for a while, so ours
stay out of their way for this call and the next. A smaller product is cut into blocks that one thread
does, by BLAS or by `register_tiles`, and we share out the blocks.
"""

# ruff: noqa: F821
# mypy: disable-error-code="name-defined"

import numba

from jitgrad import processor
from jitgrad.ops.lapack import C_INT

BLAS_INT = numba.from_dtype(C_INT)
HAS_OWN_TILES = processor.has_only_avx2()
BLOCK_VOLUME = 2**18  # The most that OpenBLAS does without threads.
LARGE_VOLUME, LARGE_OPERAND = 2**27, 2**19
# A panel of B stays in the L1 cache while the rows of a strip go by. With enough of those, it is worth copying.
PANEL_COLUMNS, PANEL_BYTES, ROWS_TO_PACK = (32, 2**14, 24) if HAS_OWN_TILES else (64, 2**15, 96)
PANEL_BYTES_AND_MARGIN = PANEL_BYTES + 64
STRIP_ROWS = 512


def multiply_by_blas(
    product: int, a: int, b: int, c: int, m: int, n: int, k: int, flip_b: int, lead_b: int, adds: int
) -> int:
    """Row-major C = A @ B is BLAS's column-major product with the operands swapped."""
    letters = spill((uint8(78 + 6 * flip_b), uint8(78 + 6 * peek(product, A_FLIPPED))))  # "N" or "T".
    lead = spill((BLAS_INT(peek(product, A_LEAD)), BLAS_INT(lead_b), BLAS_INT(peek(product, C_LEAD))))
    one, beta = peek(product, UNIT), peek(product, select(adds != 0, UNIT, NOUGHT))
    routine, shape = peek(product, ROUTINE), spill((BLAS_INT(n), BLAS_INT(m), BLAS_INT(k)))
    call_address(
        routine, letters, letters + 8, shape, shape + 8, shape + 16, one, b, lead + 8, a, lead, beta, c, lead + 16
    )
    return 0


def multiply_block(
    product: int, a: int, b: int, c: int, m: int, n: int, k: int, flip_b: int, lead_b: int, adds: int
) -> int:
    if flip_b != 0 or not HAS_OWN_TILES:
        return multiply_by_blas(product, a, b, c, m, n, k, flip_b, lead_b, adds)
    size, is_flipped = peek(product, ITEM_SIZE), peek(product, A_FLIPPED) != 0
    step_a, step_b, step_c = size * peek(product, A_LEAD), size * lead_b, size * peek(product, C_LEAD)
    down, across = select(is_flipped, size, step_a), select(is_flipped, step_a, size)
    if size == 8:
        multiply_in_registers(float64, a, down, across, b, step_b, c, step_c, m, n, k, adds)
    else:
        multiply_in_registers(float32, a, down, across, b, step_b, c, step_c, m, n, k, adds)
    return 0


def pack_panel(panel: int, b: int, depth: int, columns: int, lead: int, is_flipped: int, size: int) -> int:
    if is_flipped == 0:
        for p in range(depth):
            memcpy(panel + p * columns * size, b + p * lead * size, columns * size)
        return 0
    if size == 8:
        side = transpose_squares(float64, b, lead * size, panel, columns * size, columns, depth)
    else:
        side = transpose_squares(float32, b, lead * size, panel, columns * size, columns, depth)
    # What the squares have left.
    for p in range(select(columns % side == 0, depth & -side, 0), depth):
        for j in range(select(p < depth & -side, columns & -side, 0), columns):
            if size == 8:
                poke(panel, p * columns + j, peek(b, j * lead + p))
            else:
                poke(panel + 4 * (p * columns + j), 0, peek_as(int32, b + 4 * (j * lead + p)))
    return 0


def multiply_strip(product: int, top: int, bottom: int, left: int, right: int) -> int:
    size, flip_a, flip_b = peek(product, ITEM_SIZE), peek(product, A_FLIPPED), peek(product, B_FLIPPED)
    lead_a, lead_b, k = peek(product, A_LEAD), peek(product, B_LEAD), peek(product, DEPTH)
    width = min(right - left, PANEL_COLUMNS)
    deep = min(k, PANEL_BYTES // (size * width))
    high = BLOCK_VOLUME // (width * deep) // 6 * 6  # A tile has six rows.
    if flip_b != 0:  # BLAS is slow on a transposed B unless the sums are long, and our tiles cannot take one.
        packs = HAS_OWN_TILES or bottom - top >= min(k // 4, 64)
    else:
        packs = bottom - top >= ROWS_TO_PACK and lead_b > width
    panel = (address(stack(uint8, 1, PANEL_BYTES_AND_MARGIN)) + 63) & -64
    for p in range(0, k, deep):
        for j in range(left, right, width):
            depth, columns = min(deep, k - p), min(width, right - j)
            b = peek(product, B_DATA) + size * select(flip_b != 0, j * lead_b + p, p * lead_b + j)
            if packs:
                pack_panel(panel, b, depth, columns, lead_b, flip_b, size)
            for i in range(top, bottom, high):
                multiply_block(
                    product,
                    peek(product, A_DATA) + size * select(flip_a != 0, p * lead_a + i, i * lead_a + p),
                    select(packs, panel, b),
                    peek(product, C_DATA) + size * (i * peek(product, C_LEAD) + j),
                    min(high, bottom - i),
                    columns,
                    depth,
                    select(packs, 0, flip_b),
                    select(packs, columns, lead_b),
                    p + peek(product, ADDS),
                )
    return 0


def multiply_part(product: int, chunk: int, work: int) -> int:
    """Chunks share out the rows, or the columns if there are more of those."""
    m, n, chunks = peek(product, ROWS), peek(product, COLUMNS), peek(product, PARTS)
    units = (max(m, n) + 15) // 16
    start, end = 16 * (units * chunk // chunks), min(16 * (units * (chunk + 1) // chunks), max(m, n))
    top, bottom = select(m >= n, start, 0), select(m >= n, end, m)
    for i in range(top, bottom, STRIP_ROWS):
        multiply_strip(product, i, min(i + STRIP_ROWS, bottom), select(m >= n, 0, start), select(m >= n, n, end))
    return 0


def multiply_matrices(product: int, work: int, words: int) -> int:
    m, n, k, flip_b = peek(product, ROWS), peek(product, COLUMNS), peek(product, DEPTH), peek(product, B_FLIPPED)
    volume, owner, is_alone = min(m * n, 2**31) * k, peek(work, OWNER), peek(work, SIBLINGS) == 0
    if volume >= LARGE_VOLUME and min(min(m * n, n * k), m * k) >= LARGE_OPERAND and is_alone:
        poke(owner, BLAS_AWAKE, 2)
    a, b, c, adds = peek(product, A_DATA), peek(product, B_DATA), peek(product, C_DATA), peek(product, ADDS)
    if volume > BLOCK_VOLUME and is_alone and peek(owner, BLAS_AWAKE) == 2:
        return multiply_by_blas(product, a, b, c, m, n, k, flip_b, peek(product, B_LEAD), adds)
    if volume <= select(flip_b != 0, select(HAS_OWN_TILES, 0, BLOCK_VOLUME // 16), BLOCK_VOLUME):
        return multiply_block(product, a, b, c, m, n, k, flip_b, peek(product, B_LEAD), adds)
    most = min(max(m, n) // 16, volume // BLOCK_VOLUME // 2)
    poke(product, PARTS, chunk_count(most, max(m, n) // (2 * STRIP_ROWS)) if is_alone else 1)
    if peek(product, PARTS) == 1:
        return multiply_part(product, 0, work)
    run_chunks(function_address("multiply_part", 3), product, peek(product, PARTS), owner, words, 0)
    poke(work, SIBLINGS, 0)  # If this is the only chunk of a loop, the first part has borrowed its workspace.
    return 0
