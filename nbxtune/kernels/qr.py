"""Batched blocked Householder QR in fp32, with the result packed as `torch.geqrf` packs it.

A panel of columns is factored in registers. Its reflectors, gathered as I - V T V^T, are then applied in
place to the columns on its right. Matrices are held column-major, so their tiles are indexed [column, row].
"""

import torch
import triton
import triton.language as tl

import nbxtune

DEFAULT = {
    "PANEL": 16,
    "PANEL_VALUES_PER_THREAD": 32,
    "BLOCK_COLS": 64,
    "BLOCK_ROWS": 64,
    "num_warps": 4,
    "num_stages": 3,
}

_NARROWEST_PANEL = 16  # the least depth of a tl.dot
_PANEL_VALUES = 32768  # half of a multiprocessor's registers
_MOST_PANEL_WARPS = 16
MAX_ROWS = _PANEL_VALUES // _NARROWEST_PANEL


@triton.jit
def _reflector(column, rows, pivot):
    """The v and tau for which I - tau v v^T clears `column` below `pivot`, and the value left at `pivot`."""
    # In fp64 because what is left of a dependent column can be so small that its square underflows in fp32.
    below = tl.where(rows > pivot, column, 0.0).to(tl.float64)
    head = tl.sum(tl.where(rows == pivot, column, 0.0), axis=0).to(tl.float64)
    below_squared = tl.sum(below * below, axis=0)
    already_clear = below_squared == 0.0
    norm = tl.sqrt(head * head + below_squared)
    diagonal = tl.where(already_clear, head, tl.where(head < 0.0, norm, -norm))
    tau = (diagonal - head) / tl.where(already_clear, 1.0, diagonal)
    scale = 1.0 / tl.where(already_clear, 1.0, head - diagonal)
    v = tl.where(rows == pivot, 1.0, (below * scale).to(tl.float32))
    return v, tau.to(tl.float32), diagonal.to(tl.float32)


@triton.jit
def factor_panel_kernel(packed, taus, grams, m, n, start, WIDTH: tl.constexpr, HEIGHT: tl.constexpr):
    """Factor the WIDTH columns from `start` of one matrix, and write their tau and V^T V."""
    matrix = tl.program_id(0).to(tl.int64)
    cols, rows = tl.arange(0, WIDTH), tl.arange(0, HEIGHT)
    corner = packed + (matrix * n + start) * m + start
    inside = (cols[:, None] < n - start) & (rows[None, :] < m - start)
    panel = tl.load(corner + cols[:, None] * m + rows[None, :], inside, other=0.0)
    tl.debug_barrier()  # every warp has its share before any column is overwritten

    reflectors = tl.minimum(m, n)
    for pivot in range(tl.minimum(WIDTH, n - start)):
        is_pivot = cols[:, None] == pivot
        column = tl.sum(tl.where(is_pivot, panel, 0.0), axis=0)
        v, tau, diagonal = _reflector(column, rows, pivot)
        finished = tl.where(rows < pivot, column, tl.where(rows == pivot, diagonal, v))
        tl.store(corner + pivot * m + rows, finished, rows < m - start)
        tl.store(taus + matrix * reflectors + start + pivot, tau, start + pivot < reflectors)

        # One reduction serves twice: left of the pivot it gives V^T v, and right of it the update.
        overlap = tl.sum(panel * v[None, :], axis=1)
        tl.store(grams + (matrix * WIDTH + pivot) * WIDTH + cols, overlap)
        update = tl.where(cols > pivot, tau * overlap, 0.0)[:, None] * v[None, :]
        panel = tl.where(is_pivot, v[None, :], panel - update)


@triton.jit
def _t_factor(taus, height, gram, WIDTH: tl.constexpr):
    """A panel's T, indexed [row, column], from its tau and the part of V^T V above the diagonal."""
    rows, cols = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    overlaps = tl.load(gram + cols * WIDTH + rows)
    t = tl.where(rows == cols, tl.load(taus + cols, cols < height, other=0.0), 0.0)
    # Neighbouring groups of reflectors merge in pairs. The new corner of a pair's T is -T1 V1^T V2 T2.
    group = 1
    while group < WIDTH:
        in_corner = (rows < cols) & ((rows ^ cols) >= group) & ((rows ^ cols) < 2 * group)
        half_way = tl.dot(t, tl.where(in_corner, overlaps, 0.0), input_precision="tf32x3")
        t -= tl.dot(half_way, t, input_precision="tf32x3")
        group *= 2
    return t


@triton.jit
def _load_v(corner, m, rows, height, WIDTH: tl.constexpr):
    """Some rows of a panel's V. Its unit diagonal and the zeros above are implied: R is stored there."""
    cols = tl.arange(0, WIDTH)[:, None]
    stored = tl.load(corner + cols * m + rows, rows < height, other=0.0)
    return tl.where(rows > cols, stored, tl.where(rows == cols, 1.0, 0.0))


@triton.jit
def update_trailing_kernel(
    packed,
    taus,
    grams,
    m,
    n,
    start,
    WIDTH: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """C -= V T^T V^T C, for one strip C of the columns right of the panel at `start`."""
    strips = tl.cdiv(n - start - WIDTH, BLOCK_COLS)
    matrix = (tl.program_id(0) // strips).to(tl.int64)
    cols = WIDTH + tl.program_id(0) % strips * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[:, None]
    corner = packed + (matrix * n + start) * m + start
    strip = corner + cols.to(tl.int64) * m
    height = m - start

    overlap = tl.zeros((BLOCK_COLS, WIDTH), tl.float32)
    for top in tl.range(0, height, BLOCK_ROWS, num_stages=STAGES):
        rows = top + tl.arange(0, BLOCK_ROWS)[None, :]
        c = tl.load(strip + rows, (cols < n - start) & (rows < height), other=0.0)
        overlap = tl.dot(c, _load_v(corner, m, rows, height, WIDTH).T, overlap, input_precision="tf32x3")

    t = _t_factor(taus + matrix * tl.minimum(m, n) + start, height, grams + matrix * WIDTH * WIDTH, WIDTH)
    weights = tl.dot(overlap, t, input_precision="tf32x3")

    for top in tl.range(0, height, BLOCK_ROWS, num_stages=STAGES):
        rows = top + tl.arange(0, BLOCK_ROWS)[None, :]
        inside = (cols < n - start) & (rows < height)
        c = tl.load(strip + rows, inside, other=0.0)
        change = tl.dot(weights, _load_v(corner, m, rows, height, WIDTH), input_precision="tf32x3")
        tl.store(strip + rows, c - change, inside)


def qr(a: torch.Tensor, config: dict[str, int] | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """`torch.geqrf` of `a`, [batch, m, n]: R with the reflectors packed below its diagonal, and their tau."""
    _validate(a)
    batch, m, n = a.shape
    if config is None:
        config = nbxtune.lookup("qr/qr", dtype=a.dtype, default=DEFAULT, batch=batch, m=m, n=n)
    if config["PANEL"] < _NARROWEST_PANEL:
        raise ValueError(f"PANEL must be at least {_NARROWEST_PANEL}, not {config['PANEL']}")

    packed = a.mT.clone(memory_format=torch.contiguous_format)
    taus = a.new_empty((batch, min(m, n)))
    grams = a.new_empty((batch, config["PANEL"], config["PANEL"]))
    start = 0
    while start < min(m, n):
        height, width, warps = _panel_layout(m - start, config)
        factor_panel_kernel[(batch,)](
            packed, taus, grams, m, n, start, WIDTH=width, HEIGHT=height, num_warps=warps
        )
        if start + width < n:
            update_trailing_kernel[(batch * triton.cdiv(n - start - width, config["BLOCK_COLS"]),)](
                packed,
                taus,
                grams,
                m,
                n,
                start,
                WIDTH=width,
                BLOCK_COLS=config["BLOCK_COLS"],
                BLOCK_ROWS=config["BLOCK_ROWS"],
                STAGES=config["num_stages"],
                num_warps=config["num_warps"],
            )
        start += width
    return packed.mT, taus


def torch_qr(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The baseline: `torch.geqrf`, which picks between cuSOLVER and cuBLAS."""
    packed, taus = torch.geqrf(a)
    return packed, taus


def _panel_layout(rows: int, config: dict[str, int]) -> tuple[int, int, int]:
    """Returns a panel's height, width and warps. A tall one is narrowed until it fits in registers."""
    height = max(triton.next_power_of_2(rows), 32)
    width = min(config["PANEL"], _PANEL_VALUES // height)
    warps = height * width // (32 * config["PANEL_VALUES_PER_THREAD"])
    return height, width, min(max(warps, 1), _MOST_PANEL_WARPS)


def _validate(a: torch.Tensor) -> None:
    if a.ndim != 3:
        raise ValueError(f"a must be [batch, m, n], not {list(a.shape)}")
    if a.dtype != torch.float32:
        raise ValueError(f"a must be fp32, not {a.dtype}")
    if a.shape[1] > MAX_ROWS:
        raise ValueError(f"a may have at most {MAX_ROWS} rows, so that a panel fits, not {a.shape[1]}")
