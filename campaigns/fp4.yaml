# C = A @ B.T for block-scaled FP4: e2m1 values packed two to a byte, with an e4m3 scale for each 16.
#
# The host function builds TMA descriptors whose blocks come from the config. On an H100 the kernel decodes its
# tiles to fp16. To compile its native path with no such card:  nbxtune plan campaigns/fp4.yaml --target sm_100
name: fp4
search: auto
kernels:
  fp4_gemm:
    call: nbxtune.kernels.fp4:fp4_gemm
    reference: nbxtune.kernels.fp4_format:exact_gemm
    baseline: nbxtune.kernels.fp4_format:decode_then_gemm
    inputs: nbxtune.kernels.fp4_format:random_operands  # packed tensors cannot be declared by shape alone
    dtype: [fp16]                                       # of the result
    shapes:
      - {M: [16, 128, 2048], "N,K": [[4096, 7168], [7168, 2048]]}
    buckets: {M: pow2}

    grid:
      - BLOCK_M: [16, 32, 64]
        BLOCK_N: [32, 64, 128]
        BLOCK_K: [256]  # the least for which a row of scales fills TMA's 16 bytes
        GROUP_M: [8]
        SPLIT_K: [1, 2, 4, 8]
        PROGRAMS_PER_SM: [2, 4]
        num_warps: [4]
        num_stages: [2, 4]
      - BLOCK_M: [128]
        BLOCK_N: [32, 64, 128]
        BLOCK_K: [256]
        GROUP_M: [8]
        SPLIT_K: [1, 2, 4]
        PROGRAMS_PER_SM: [1, 2]
        num_warps: [8]
        num_stages: [2, 4]
    where:
      # This one names no tuned parameter, so it limits the shapes: TMA cannot read the scales of any other K.
      - K % 256 == 0
      # Tiles are neither mostly padding nor needlessly short, and K is split only to occupy the card.
      - BLOCK_M <= max(16, next_pow2(M))
      - 4 * BLOCK_M >= min(M, 256)
      - SPLIT_K == 1 or cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N) * SPLIT_K <= 512
    default:
      BLOCK_M: 128
      BLOCK_N: 128
      BLOCK_K: 256
      GROUP_M: 8
      SPLIT_K: 1
      PROGRAMS_PER_SM: 1
      num_warps: 8
      num_stages: 3

    rehearsal:
      shapes:
        - {M: 24, N: 48, K: 512}
      grid:
        BLOCK_M: [32]
        BLOCK_N: [32, 64]
        BLOCK_K: [256]
        GROUP_M: [8]
        SPLIT_K: [1, 2]
        PROGRAMS_PER_SM: [1]
        num_warps: [4]
        num_stages: [2]
      where:
        - K % 256 == 0
