# yaml-language-server: $schema=campaign.schema.json
#
#   nbxtune plan starter.yaml     checks this file, and counts its work
#   nbxtune sweep starter.yaml    tunes it, and stores the winners
#   nbxtune show-store            lists them
name: starter

kernels:
  rms_norm:                               # known from here on as starter/rms_norm
    # Code is file.py:name, beside this file, or package.module:name.
    kernel: starter.py:rms_norm_kernel    # the @triton.jit function
    call: starter.py:rms_norm             # the function that launches it, unedited
    reference: starter.py:reference       # every candidate is checked against this
    baseline: starter.py:baseline         # optional: a library call, timed beside the winner

    # The arguments of `call`. A list is the shape of a random tensor.
    inputs:
      x: [M, N]
      weight: [N]
    dtype: [fp16]

    # Lists multiply out: these are four shapes.
    shapes:
      - {M: [64, 4096], N: [1024, 4096]}
    # The winner for M=4096 is proven for, and serves, every M from 2049 to 4096. N must match exactly.
    buckets: {M: pow2}

    # The values to try, for the kernel's parameters and for launch options.
    grid:
      BLOCK: [256, 1024, 4096]
      num_warps: [2, 4, 8]
    # Only configs for which this holds are tried.
    where: ["BLOCK <= next_pow2(N)"]

    # With no GPU, a sweep runs in Triton's slow interpreter, and these fields replace those above.
    rehearsal:
      shapes: [{M: 2, N: [300, 600]}]
      grid: {BLOCK: [256, 512]}
