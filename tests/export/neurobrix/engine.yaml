kernels:
  matmul:
    kernel: host.py:matmul_kernel
    call: host.py:matmul
    reference: host.py:reference
    baseline: host.py:reference
    inputs: {a: [M, K], b: [K, N]}
    dtype: fp16
    shapes: {M: [64, 1500], N: 1280, K: 1280}
    grid: {BLOCK_M: [64, 128], BLOCK_N: [64, 128], BLOCK_K: [32, 64], num_warps: 4, num_stages: [3, 4]}
    rehearsal:
      shapes: {M: 24, N: 40, K: 48}
      grid: {BLOCK_M: 32, BLOCK_N: 64, BLOCK_K: 64, num_warps: [2, 4]}
