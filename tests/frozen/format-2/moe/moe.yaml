# The fused-MoE layer of qwen3_moe-tp2 in vLLM.
#
#   nbxtune sweep moe.yaml
#   nbxtune export qwen3_moe-tp2 --format vllm --out tables/
name: qwen3_moe-tp2

kernels:
  vllm:
    kernel: moe_layer.py:layer.kernel        # the engine's own
    call: moe_layer.py:layer.run             # both products, through the engine's launcher
    inputs: moe_layer.py:layer.inputs
    reference: moe_layer.py:layer.reference
    default: moe_layer.py:layer.defaults     # the engine's default, and its own table's config if it has one
    baseline: moe_layer.py:layer.as_shipped  # what the engine launches today
    dtype: bf16

    # E experts on this rank, each of width N, for a hidden size of K. M counts tokens.
    shapes:
      - M: [1, 16]
        routing: [uniform, crowded]  # the first is timed, and both are proven
        engine: vllm
        quant: none
        E: 128
        N: 384
        K: 2048
        top_k: 8
    key: [M, engine, quant, E, N, K, top_k]
    # The engine takes the nearest batch size, so each bucket ends half way to the next one.
    buckets:
      M: [8, 16384]

    search: auto
    grid:
      BLOCK_SIZE_M: [16, 32, 64, 128, 256]
      BLOCK_SIZE_N: [32, 64, 128, 256]
      BLOCK_SIZE_K: [32, 64, 128]
      GROUP_SIZE_M: [1, 16, 64]
      num_warps: [4, 8]
      num_stages: [2, 3, 4, 5, 6, 8]
    where:
      # An expert gets about M * top_k / 128 tokens. A tile is neither mostly padding nor needlessly short.
      - BLOCK_SIZE_M <= max(16, 4 * next_pow2(cdiv(M * top_k, 128)))
      - 4 * BLOCK_SIZE_M >= min(M * top_k / 128, 256)
      # A warp has enough to do, and its sums fit in its registers.
      - 128 * num_warps <= BLOCK_SIZE_M * BLOCK_SIZE_N <= 4096 * num_warps
      # Deep pipelines pay only where there are too few tiles to fill the card.
      - num_stages <= 5 or M * top_k <= 128

    rehearsal:                               # with no GPU: a small layer, in Triton's interpreter
      dtype: fp16
      shapes:
        - M: [1, 4]
          routing: [uniform, crowded]
          engine: vllm
          quant: none
          E: 8
          N: 32
          K: 64
          top_k: 2
      buckets: {M: [2, 5]}
      grid: {BLOCK_SIZE_M: [16, 32], BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 32, GROUP_SIZE_M: 1}
      where: null
      values: declared
