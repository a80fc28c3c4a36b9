# Batched Householder QR in fp32, against torch.geqrf.
#
# One config serves two kernels, which alternate: one factors a panel of columns, and the other updates the
# columns on its right in place. A QR is not unique, so a `check` stands where the reference would.
name: qr
search: auto
kernels:
  qr:
    call: nbxtune.kernels.qr:qr
    baseline: nbxtune.kernels.qr:torch_qr
    inputs: nbxtune.kernels.qr_check:mixed_rank_batch  # half of the matrices are rank-deficient
    check: nbxtune.kernels.qr_check:qr_deviation       # residual and orthogonality, in fp64
    tolerance: 5e-5                                    # well above fp32's rounding, well below plain TF32's
    dtype: [fp32]
    shapes:
      - {batch: 16, n: [32, 128, 256, 512, 1024, 2048], m: n}

    grid:
      # The panel kernel: its columns, and through each thread's share of them, its warps.
      PANEL: [16, 32]
      PANEL_VALUES_PER_THREAD: [16, 64]
      # The update kernel.
      BLOCK_COLS: [16, 32, 64]
      BLOCK_ROWS: [32, 64, 128]
      num_warps: [4]
      num_stages: [3]
    where:
      # Smaller tiles leave threads idle, and larger ones spill.
      - BLOCK_COLS * BLOCK_ROWS >= 1024
      - BLOCK_COLS * BLOCK_ROWS <= 4096
    default:
      PANEL: 16
      PANEL_VALUES_PER_THREAD: 32
      BLOCK_COLS: 64
      BLOCK_ROWS: 64
      num_warps: 4
      num_stages: 3

    rehearsal:
      shapes:
        - {batch: 2, n: 18, m: n}
      grid:
        PANEL: [16, 32]
        PANEL_VALUES_PER_THREAD: [32]
        BLOCK_COLS: [16, 32]
        BLOCK_ROWS: [32]
        num_warps: [4]
        num_stages: [3]
      where: []
