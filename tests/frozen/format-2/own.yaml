name: own
kernels:
  window:
    kernel: app.py:window_kernel
    call: app.py:window_sum
    reference: app.py:reference
    inputs: {x: [n], window: 11}
    shapes: {n: 60}
    grid: {SPAN: 16}
    default: {SPAN: 16}
