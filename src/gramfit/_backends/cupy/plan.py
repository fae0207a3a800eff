"""Which kernels a job takes, and how its work is cut up. Only the shapes decide, never the card, so
that the order of summation is the same everywhere."""

from __future__ import annotations

from typing import NamedTuple

from gramfit._core.solve.tolerances import BLOCK_ROWS

# `Backend.chunk` on a GPU, where each array operation is a launch.
GPU_CHUNK = 2**22

# These repeat the kernels' constants.
MOST_THREADS = 192
PRODUCT_ROWS = 256  # in each of cuBLAS's products; with fewer, writing them would take most time
TINY_COLUMNS = 8
SCRATCH_BYTES = 24 * 8  # of shared memory, for each thread

SHARED_BYTES = 48 * 1024  # what any card gives a block without being asked
EXACT_COST = 25  # float64 instructions in a double-double multiply-add, with its loads


class Tuning(NamedTuple):
    """Where one route gives way to another."""

    wave: int = 264  # the blocks that an H100 runs at once: two on each multiprocessor
    # A block alone reads and multiplies this much in about the time of the launches that it spares.
    block_work: int = 4_000_000
    tiny_fits: int = 2048  # fewer run at once on a warp each, and need no kernel of their own
    segment_rows: int = 1024  # the fewest that pay for a segment's own sums
    widest_fused: int = 127  # past it, cuBLAS's tensor cores make up for writing the rows out
    widest_in_block: int = 64  # past it, the whole grid factors a fit's sums
    # Float32 products save more than their residual pass costs from so many columns, with twelve
    # more for each response. These are the CPU kernel's figures.
    narrowest_single: int = 56
    panel_rows: int = 32  # of the exact elimination
    # A desktop's watchdog ends a launch after about two seconds. A consumer card runs some 2**38
    # float64 instructions a second, and one of its multiprocessors 2**31.
    launch_work: int = 2**37
    largest_solve: int = 2**27  # q²(k + 4): twice the multiply-adds that are left to one block
    spare_bytes: int = 2**24  # of scratch memory, or a fortieth of the data if that is more
    workspace_bytes: int = 2**28  # for the fits of a batch that are in progress together


class Shape(NamedTuple):
    """`fits` designs of `n` rows, or with `n = 0` as many finished sums."""

    fits: int
    n: int
    p: int
    k: int
    itemsize: int


class Plan(NamedTuple):
    """How a job is launched."""

    threads: int
    blocks: int  # of the kernel `advance`
    room: int  # doubles in a fit's workspace
    workspaces: int  # in global memory; 0 if each block's is in shared memory
    tiny: bool = False  # one thread tries each fit first
    segments: int = 0  # of each fit's rows; 0 if one block does a whole fit
    segment_rows: int = 0
    packed_blocks: int = 0  # of PRODUCT_ROWS, given to cuBLAS at a time; 0 for the fused pass
    grid_factor: bool = False
    single: bool = False  # each fit first tries float32 products


def pieces(count: int, size: int) -> int:
    return -(-count // size)


def takes(tuning: Tuning, shape: Shape) -> bool:
    """Whether the kernels take this job. They count columns and tasks in 32 bits."""
    fits, _, p, k, _ = shape
    return fits > 0 and 0 < k < 2**24 and (p + 1) ** 2 * (k + 4) <= tuning.largest_solve


def fits_at_once(tuning: Tuning, shape: Shape) -> int:
    """How many fits of a batch make one job."""
    if _block_for_each(tuning, shape):
        return max(1, tuning.launch_work // _hardest_work(shape))
    return max(1, tuning.workspace_bytes // (8 * _room(shape)))


def plan(tuning: Tuning, shape: Shape, floats: bool = False) -> Plan:
    """`floats` says that only coefficients are wanted, of unweighted float32 data."""
    fits, n, p, k, itemsize = shape
    spare = max(tuning.spare_bytes, fits * n * (p + k) * itemsize // 40)
    if _block_for_each(tuning, shape):
        return _in_blocks(tuning, shape, spare)
    single = floats and p >= tuning.narrowest_single + 12 * k and n >= 4 * p
    return _in_segments(tuning, shape, spare)._replace(single=single)


def product_tasks(q: int, m: int) -> int:
    """The fast pass's products of panels (products.cuh). It sizes grids, which may be any size."""
    across = pieces(m, 6)
    panels = 1 if across <= 19 else pieces(across, 13)
    rows = pieces(q, 6 * pieces(across, panels))
    return rows * panels - rows * (rows - 1) // 2 + panels - rows


def _block_for_each(tuning: Tuning, shape: Shape) -> bool:
    """For fits too small to share out, or enough to fill the card and each over soon."""
    fits, n, p, k, _ = shape
    # A multiprocessor does about 40 multiply-adds while it reads one number.
    work = max(n, 1) * (p + 1 + k) * (p // 2 + 40)
    if work <= tuning.block_work and p <= tuning.widest_in_block:
        return True
    full = fits >= tuning.wave and tuning.block_work > 0
    return full and _hardest_work(shape) * tuning.wave <= tuning.launch_work


def _hardest_work(shape: Shape) -> int:
    """The instructions of one fit's exact pass, two residual passes and exact solve."""
    _, n, p, k, _ = shape
    q, m = p + 1, p + 1 + k
    return EXACT_COST * q * (n * (m + 4 * k) + q * m)


def _room(shape: Shape) -> int:
    """Fit's layout in job.cuh, ending in a double-double Estimate. The kernel checks the total."""
    q, k = shape.p + 1, shape.k
    m = q + k
    return 8 + 3 * m + 4 * (q + 1) * m + 2 * q * (2 * q + k + 2) + 4 * q * k + 5 * q + 7 * k + 1


def _in_blocks(tuning: Tuning, shape: Shape, spare: int) -> Plan:
    (fits, n, p, k, _), room = shape, _room(shape)
    # A warp is enough for a fit of a few rows and columns, and then more fits run at once.
    threads = 32 if p + k < 24 and n <= 256 else MOST_THREADS
    blocks = min(fits, 32 * tuning.wave)
    if SCRATCH_BYTES * threads + 8 * room <= SHARED_BYTES:
        tiny = fits >= tuning.tiny_fits and 0 < n <= BLOCK_ROWS and p > 0 and p + k < TINY_COLUMNS
        return Plan(threads, blocks, room, 0, tiny)
    blocks = min(blocks, max(tuning.wave // 2, spare // (8 * room), 1))
    return Plan(threads, blocks, room, blocks)


def _in_segments(tuning: Tuning, shape: Shape, spare: int) -> Plan:
    fits, n, p, k, _ = shape
    q, m = p + 1, p + 1 + k
    # Eight waves, so that the last being short matters little, and whole ones if memory is short.
    others = fits * product_tasks(q, m)
    blocks = min(8 * tuning.wave, others * (spare // (16 * (q + 1) * m * fits)))
    blocks -= blocks % tuning.wave if blocks > tuning.wave else 0
    rows = max(tuning.segment_rows, pieces(n, max(1, blocks // others)))
    packed = 0
    if p > tuning.widest_fused and fits == 1 and k <= p:
        packed = min(pieces(n, PRODUCT_ROWS), max(1, spare // (8 * m * (2 * PRODUCT_ROWS + m))))
    segments, grid_factor = max(1, pieces(n, rows)), p > tuning.widest_in_block
    return Plan(MOST_THREADS, fits, _room(shape), fits, False, segments, rows, packed, grid_factor)
