name: own
kernels:
  gather:
    kernel: app.py:gather_kernel
    call: app.py:gather
    reference: app.py:reference
    baseline: app.py:reference
    inputs:
      table: [40]
      index: {shape: [n], dtype: int64, fill: {randint: [0, 40]}}
    dtype: [fp16]
    shapes:
      - {n: [100, 200]}
    buckets: {n: pow2}
    key: {n: "index.shape[0]"}
    where: [n % 2 == 0]
    tolerance: 1e-3
rules:
  compile_timeout: 2m
  memory_limit: 4 GiB
