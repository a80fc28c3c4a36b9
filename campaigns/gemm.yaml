# C = A @ B.T, as a linear layer computes it, against cuBLAS.
#
# The host function has a `config` parameter, so it is handed each candidate. It needs that for split-K:
# SPLIT_K decides the size of an fp32 buffer, and whether a second kernel runs. Both kernels are timed.
name: gemm
search: auto
kernels:
  gemm:
    call: nbxtune.kernels.gemm:gemm
    reference: nbxtune.kernels.gemm:torch_gemm
    baseline: nbxtune.kernels.gemm:torch_gemm
    inputs:
      a: [M, K]
      b: [N, K]
    dtype: [fp16, bf16]
    shapes:
      # The router of a mixture of experts, from one token to a long prompt.
      - {M: [1, 16, 64, 256, 1000, 4096, 16384], N: 256, K: 7168}
      # An 8B model's attention output and MLP up-projection, decoding and prefilling.
      - {M: [16, 2048], "N,K": [[4096, 4096], [14336, 4096]]}
    buckets: {M: pow2}

    # Three grids, which add up.
    grid:
      # Few rows: the time goes on reading B, so take deep steps along K.
      - BLOCK_M: [16, 32, 64]
        BLOCK_N: [32, 64, 128]
        BLOCK_K: [128, 256]
        GROUP_M: [8]
        SPLIT_K: [1, 2, 4, 8, 16, 32]
        num_warps: [4]
        num_stages: [3, 5]
      # Some hundreds of rows.
      - BLOCK_M: [64, 128]
        BLOCK_N: [64, 128]
        BLOCK_K: [64]
        GROUP_M: [8]
        SPLIT_K: [1, 2, 4, 8, 16]
        num_warps: [4]
        num_stages: [3, 5, 7]
      # Thousands of rows: the time goes on the tensor cores, so take large tiles.
      - BLOCK_M: [128, 256]
        BLOCK_N: [128, 256]
        BLOCK_K: [64, 128]
        GROUP_M: [8, 16]
        SPLIT_K: [1, 2, 4, 8]
        num_warps: [8]
        num_stages: [3, 4, 5]
    where:
      # Tiles are neither mostly padding nor needlessly short.
      - BLOCK_M <= max(16, next_pow2(M))
      - 4 * BLOCK_M >= min(M, 256)
      # There are enough programs to occupy the card, and K is split only to get them.
      - cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N) * SPLIT_K >= 48
      - SPLIT_K == 1 or cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N) * SPLIT_K <= 512
      # Groups differ only when there are more rows of tiles than one group holds.
      - GROUP_M == 8 or cdiv(M, BLOCK_M) > 8
      # The sums fit in registers, and the stages in an H100's shared memory.
      - BLOCK_M * BLOCK_N <= 128 * 256
      - 2 * (BLOCK_M + BLOCK_N) * BLOCK_K * num_stages <= 227 * 1024
    default: {BLOCK_M: 128, BLOCK_N: 128, BLOCK_K: 64, GROUP_M: 8, SPLIT_K: 1, num_warps: 8, num_stages: 3}

    rehearsal:
      dtype: [fp16]  # the interpreter computes bf16 wrongly
      shapes:
        - {M: [1, 24], N: 48, K: 160}
      grid:
        BLOCK_M: [32]
        BLOCK_N: [32, 64]
        BLOCK_K: [64]
        GROUP_M: [8]
        SPLIT_K: [1, 2]
        num_warps: [4]
        num_stages: [3]
      where: []
