# Batched matrix products against cuBLAS: 16-bit, fp32 at three precisions, and fp32 x fp16.
#
# One kernel serves them all. Its EVEN_K heuristic drops the masks along K wherever a candidate's
# BLOCK_K divides K, so the same key races masked and unmasked loops.
name: bmm
search: auto

kernels:
  half:
    kernel: &kernel nbxtune.kernels.bmm:product_kernel
    call: nbxtune.kernels.bmm:bmm
    reference: &reference nbxtune.kernels.bmm:reference
    baseline: &baseline nbxtune.kernels.bmm:baseline
    inputs:
      a: [batch, M, K]
      b: [batch, K, N]
    dtype: [fp16, bf16]
    shapes:
      - {batch: 64, M: 512, N: 64, K: 512}      # attention weights x values
      - {batch: 8, M: 1024, N: 1024, K: 1024}
      - {batch: 32, M: 300, N: 400, K: 208}     # ragged for every tile
    grid: &half_grid
      BLOCK_M: [64, 128, 256]
      BLOCK_N: [64, 128, 256]
      BLOCK_K: [32, 64]
      num_warps: [4, 8]
      num_stages: [3, 4]
    where: &half_where
      - BLOCK_N <= next_pow2(N)
      # Four warps multiply 64 rows at a time, and the sums fit in their registers.
      - &warps_have_rows BLOCK_M >= 16 * num_warps
      - &sums_fit BLOCK_M * BLOCK_N <= 4096 * num_warps
    rehearsal:
      dtype: [fp16]
      shapes: [{batch: 2, M: 20, N: 24, K: 48}]
      grid: &small_grid {BLOCK_M: [32, 64], BLOCK_N: [32], BLOCK_K: [16, 32], num_warps: [4], num_stages: [2]}
      where: []

  # Scaled attention scores, plus one mask that the whole batch shares.
  baddbmm:
    kernel: *kernel
    call: nbxtune.kernels.bmm:baddbmm
    reference: *reference
    baseline: *baseline
    inputs:
      bias: [1, M, N]
      a: [batch, M, K]
      b: {shape: [batch, K, N], layout: transposed}
      alpha: 0.125
      beta: 0.5
    dtype: [fp16]
    shapes:
      - {batch: 64, M: 512, N: 512, K: [64, 80]}
    grid: *half_grid
    where:
      - *warps_have_rows
      # The tile of bias takes registers too.
      - BLOCK_M * BLOCK_N <= 2048 * num_warps
    rehearsal:
      shapes: [{batch: 2, M: 20, N: 24, K: 16}]
      grid: *small_grid
      where: []

  # The precision is a flag in the key: each has a winner of its own. Both meet fp32's tolerance.
  fp32:
    kernel: *kernel
    call: nbxtune.kernels.bmm:bmm
    reference: *reference
    baseline: *baseline
    inputs:
      a: [batch, M, K]
      b: [batch, K, N]
      precision: precision
    dtype: [fp32]
    shapes:
      - {batch: 64, M: 256, N: 256, K: 64, precision: [ieee, tf32x3]}
      - {batch: 16, M: 512, N: 512, K: 512, precision: [ieee, tf32x3]}
    grid: &fp32_grid
      BLOCK_M: [32, 64, 128]
      BLOCK_N: [64, 128]
      BLOCK_K: [16, 32]
      num_warps: [4, 8]
      num_stages: [2, 3, 4]
    where: &fp32_where
      # Operands pass through registers here, which leaves room for half as many sums.
      - BLOCK_M * BLOCK_N <= 2048 * num_warps
      - BLOCK_M * BLOCK_N >= 1024 * num_warps
    rehearsal:
      shapes: [{batch: 2, M: 20, N: 24, K: 48, precision: [ieee, tf32x3]}]
      grid: *small_grid
      where: []

  # TF32 stands apart because it needs a looser tolerance.
  tf32:
    kernel: *kernel
    call: nbxtune.kernels.bmm:bmm
    reference: *reference
    baseline: *baseline
    inputs:
      a: [batch, M, K]
      b: {shape: [batch, K, N], layout: transposed}   # tensor cores read 32-bit operands along K only
      precision: precision
    dtype: [fp32]
    tolerance: 1.0e-2
    shapes:
      - {batch: 64, M: 256, N: 256, K: 64, precision: tf32}
      - {batch: 16, M: 512, N: 512, K: 512, precision: tf32}
    grid:
      BLOCK_M: [64, 128, 256]
      BLOCK_N: [64, 128, 256]
      BLOCK_K: [16, 32]
      num_warps: [4, 8]
      num_stages: [3, 4]
    where: *half_where
    rehearsal:
      shapes: [{batch: 2, M: 20, N: 24, K: 48, precision: tf32}]
      grid: *small_grid
      where: []

  # fp32 activations x fp16 weights. The baseline has to widen the weights in memory first.
  mixed:
    kernel: *kernel
    call: nbxtune.kernels.bmm:bmm
    reference: *reference
    baseline: *baseline
    inputs:
      a: [batch, M, K]
      b: {shape: [batch, K, N], dtype: fp16}
      precision: precision
    dtype: [fp32]
    shapes:
      - {batch: 16, M: 256, N: 512, K: 512, precision: [ieee, tf32x3]}
    grid: *fp32_grid
    where: *fp32_where
    rehearsal:
      shapes: [{batch: 2, M: 20, N: 24, K: 48, precision: ieee}]
      grid: *small_grid
      where: []
