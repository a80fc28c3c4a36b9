kernels:
  in_place: &axpy
    kernel: sound.py:axpy_kernel
    call: sound.py:accumulate
    reference: sound.py:accumulated
    inputs: {x: [n], y: [n]}
    dtype: fp16
    shapes: {n: 200}
    buckets: {n: pow2}
    grid: {BLOCK: [64, 128]}
  interleaved: {<<: *axpy, inputs: "sound.py:interleaved"}
  aliased: {<<: *axpy, inputs: "sound.py:aliased"}
  strided: &fresh
    <<: *axpy
    call: sound.py:axpy
    reference: sound.py:axpy_reference
    inputs: sound.py:strided_and_broadcast
  minus_infinity: {<<: *fresh, inputs: "sound.py:with_minus_infinity"}
  empty: {<<: *fresh, inputs: {x: [n], y: [n]}, shapes: {n: 0}}
  fp8: {<<: *fresh, call: "sound.py:to_fp8", inputs: {x: [n], y: [n]}}
  # These round up into the next power of two.
  fp8_carry:
    <<: *fresh
    call: sound.py:to_fp8
    inputs: {x: {shape: [n], fill: zeros}, y: {shape: [n], fill: {randint: [120, 128]}}}
    tolerance: 0.1
  warm: {<<: *fresh, timing: warm, deterministic: true}
  warm_in_place: {<<: *axpy, timing: warm}
  all_zero: {<<: *axpy, call: "sound.py:cancel", reference: "torch:zeros_like", inputs: {x: [n]}}
  containers:
    <<: *axpy
    call: sound.py:axpy_of_containers
    reference: sound.py:containers_reference
    inputs: sound.py:in_containers
  gather:
    <<: *axpy
    kernel: sound.py:gather_kernel
    call: sound.py:gather
    reference: sound.py:gathered
    dtype: int64
    inputs:
      table: {shape: [50], fill: {randint: [-2, 2]}}
      places: {shape: [n], fill: {randint: [0, 50]}}
  split_sum:
    kernel: sound.py:split_sum_kernel
    call: sound.py:split_sum
    reference: sound.py:column_sums
    inputs: {x: [65536, 8]}
    dtype: [fp16, fp32]
    grid: {BLOCK: [1024, 2048]}
    rehearsal: {grid: {BLOCK: [16384, 32768]}, default: {BLOCK: 16384}}
  softmax:
    kernel: sound.py:softmax_kernel
    call: sound.py:softmax
    reference: sound.py:softmax_reference
    inputs: {x: [2 ** 20]}
    dtype: [fp16, fp32]
    grid: {BLOCK: [8192, 16384]}
    rehearsal: {grid: {BLOCK: [262144, 524288]}, default: {BLOCK: 262144}}
  own_list:
    kernel: sound.py:hooked_sum_kernel
    call: sound.py:hooked_sum
    reference: sound.py:sum_of_squares
    inputs: {x: [n]}
    shapes: {n: 192}
    buckets: {n: pow2}
  by_config:
    call: sound.py:axpy_by_config
    check: sound.py:residual
    tolerance: 1e-5
    inputs: {x: [200], y: [200]}
    grid: {BLOCK: [64, 128]}
