kernels:
  allocated: &double
    kernel: defects.py:double_kernel
    call: defects.py:double
    reference: defects.py:doubled
    inputs: {x: [n]}
    dtype: fp32
    shapes: {n: 256}
    buckets: {n: pow2}
    grid:
      FLAW: [hole, after_output, before_output, after_input, before_input, writes_input, unmasked_copy,
             bumps_margin, none, reads_outside, round_sizes, top_of_bucket, one_in_three, nan]
  passed_in:
    <<: *double
    call: defects.py:double_into
    reference: defects.py:doubled_into
    inputs: {x: [n], out: {shape: [n], fill: empty}}
    dtype: fp16
    grid: {FLAW: [none, hole, after_output, before_output, unmasked_copy]}
  integers:
    <<: *double
    inputs: {x: {shape: [n], fill: {randint: [-50, 50]}}}
    dtype: int32
    grid: {FLAW: [none, hole, after_output]}
  tiny:
    <<: *double
    inputs: defects.py:tiny_values
    grid: {FLAW: [none, zeros]}
  largest:
    kernel: defects.py:largest_kernel
    call: defects.py:largest
    reference: torch:max
    inputs: {x: [100]}
    grid: {FLAW: [none, unmasked_load]}
  two_outputs:
    kernel: defects.py:two_outputs_kernel
    call: defects.py:two_outputs
    reference: defects.py:both_scaled
    inputs: {x: [256]}
    dtype: fp16
    grid: {FLAW: [none, one_percent]}
  masked:
    kernel: defects.py:masked_kernel
    call: defects.py:masked
    reference: defects.py:mostly_masked
    inputs: {x: [256]}
    grid: {FLAW: [none, zeros]}
