# Super-resolution: the layers of Real-ESRGAN x2, Real-ESRGAN x4 and HAT-S x4.
#
# An image is upscaled one tile at a time, so every layer is tuned at three tile sizes.
# A layer that two models share is tuned once.
name: sr
search: auto

kernels:
  conv2d:
    kernel: nbxtune.kernels.conv2d:conv2d_kernel
    call: nbxtune.kernels.conv2d:conv2d
    reference: nbxtune.kernels.conv2d:reference
    baseline: nbxtune.kernels.conv2d:baseline
    inputs:
      x: {shape: [1, C_in, H, W], layout: channels_last}
      weight: {shape: [C_out, C_in, 3, 3], layout: channels_last}
      bias: [C_out]
      padding: 1
    dtype: [fp16]
    # No buckets: the best config for one H and W can be far from the best for the next.
    key: [C_in, C_out, H, W]
    shapes:
      # Real-ESRGAN x4: the head, a dense block, the upsampler at 1x, 2x and 4x, and the tail.
      - {C_in: 3, C_out: 64, "H,W": &tiles [[64, 64], [112, 80], [240, 320]]}
      - {C_in: [64, 96, 128, 160], C_out: 32, "H,W": *tiles}
      - {C_in: 192, C_out: 64, "H,W": *tiles}
      - {C_in: 64, C_out: 64, "H,W": *tiles}
      - {C_in: 64, C_out: 64, "H,W": &doubled [[128, 128], [224, 160], [480, 640]]}
      - {C_in: 64, C_out: [64, 3], "H,W": &quadrupled [[256, 256], [448, 320], [960, 1280]]}

      # Real-ESRGAN x2 folds each 2x2 of pixels into channels, and runs the same network at half size.
      - {C_in: 12, C_out: 64, "H,W": &halved [[32, 32], [56, 40], [120, 160]]}
      - {C_in: [64, 96, 128, 160], C_out: 32, "H,W": *halved}
      - {C_in: [192, 64], C_out: 64, "H,W": *halved}
      - {C_in: 64, C_out: [64, 3], "H,W": *doubled}

      # HAT-S x4: the head, channel attention's squeeze and expansion, the body, the upsampler and the tail.
      - {"C_in,C_out": [[3, 144], [144, 6], [6, 144], [144, 144], [144, 64], [64, 256]], "H,W": *tiles}
      - {C_in: 64, C_out: 256, "H,W": *doubled}
      - {C_in: 64, C_out: 3, "H,W": *quadrupled}
    grid:
      BLOCK_M: [64, 128, 256]           # output pixels
      BLOCK_N: [16, 32, 64, 128, 256]   # output channels
      BLOCK_K: [16, 32, 64, 128]        # taps x input channels
      num_warps: [4, 8]
      num_stages: [2, 3, 4, 6]
    where:
      # A tile is never mostly empty. A small map needs small tiles to occupy the card; a large one
      # would be read over and over by them.
      - BLOCK_N <= max(16, next_pow2(C_out))
      - 2 * BLOCK_N >= min(C_out, 128) or H * W <= 4096
      - BLOCK_M * BLOCK_N <= 4 * H * W
      - BLOCK_K >= 32 or C_in < 16
      # Four warps multiply 64 rows at a time.
      - &warps_have_rows BLOCK_M >= 16 * num_warps
      # The sums fit in registers, and so do the addresses: eight loads a thread, of up to eight channels.
      - &sums_fit BLOCK_M * BLOCK_N <= 4096 * num_warps
      - BLOCK_M * BLOCK_K <= 256 * num_warps * min(C_in, 8)
      # The stages fit in shared memory, and the loop is long enough to fill them.
      - &stages_fit 2 * (BLOCK_M + BLOCK_N) * BLOCK_K * num_stages <= 200 * 1024
      - num_stages <= cdiv(9 * C_in, BLOCK_K) + 1
    rehearsal:
      shapes:
        - {C_in: 3, C_out: 16, H: 8, W: 8}
        - {C_in: 8, C_out: 6, H: 9, W: 7}
      grid: {BLOCK_M: [64], BLOCK_N: [16, 32], BLOCK_K: [32, 64], num_warps: [4], num_stages: [2]}
      where: []

  # HAT-S's linear layers see one row for each pixel.
  linear:
    kernel: nbxtune.kernels.matmul:product_kernel
    call: nbxtune.kernels.matmul:addmm
    reference: nbxtune.kernels.matmul:reference
    baseline: nbxtune.kernels.matmul:baseline
    inputs:
      bias: [N]
      a: [M, K]
      b: {shape: [K, N], layout: transposed}   # as torch.nn.Linear keeps its weight
    dtype: [fp16]
    key: [M, N, K]
    buckets: {M: fine}
    shapes:
      # Queries, keys and values; the projection; the MLP's two halves.
      - {"N,K": [[432, 144], [144, 144], [288, 144], [144, 288]], M: H * W, "H,W": *tiles}
    grid: &product_grid
      BLOCK_M: [64, 128, 256]
      BLOCK_N: [32, 64, 128, 256]
      BLOCK_K: [16, 32, 64, 128]
      num_warps: [4, 8]
      num_stages: [2, 3, 5]
    where:
      - BLOCK_M <= 128 and BLOCK_N <= N and BLOCK_K <= 64
      - *warps_have_rows
      - *sums_fit
      - *stages_fit
      - &stages_fill num_stages <= cdiv(K, BLOCK_K) + 1
    rehearsal:
      shapes: [{M: [24, 70], N: 48, K: 24}]
      grid: &small_product_grid
        {BLOCK_M: [64, 128], BLOCK_N: [64], BLOCK_K: [16, 32], num_warps: [4], num_stages: [2]}
      where: []

  # HAT-S attends within windows of 16x16 pixels, with 6 heads of 24 channels. A window's 256 pixels
  # look at each other, or at the 576 of an overlapping 24x24 window.
  attention_scores:
    kernel: nbxtune.kernels.bmm:product_kernel
    call: nbxtune.kernels.bmm:bmm
    reference: nbxtune.kernels.bmm:reference
    baseline: nbxtune.kernels.bmm:baseline
    inputs:
      a: [batch, M, K]
      b: {shape: [batch, K, N], layout: transposed}
    dtype: [fp16]
    key: [batch, M, N, K]
    shapes:
      - {M: 256, N: [256, 576], K: 24, batch: &heads "6 * cdiv(H, 16) * cdiv(W, 16)", "H,W": *tiles}
    grid: *product_grid
    where: &attention_where
      - BLOCK_N <= next_pow2(N) and BLOCK_K <= next_pow2(K)
      - *warps_have_rows
      - *sums_fit
      - *stages_fit
      - *stages_fill
    rehearsal:
      shapes: [{batch: 2, M: 32, N: 40, K: 24}]
      grid: *small_product_grid
      where: []

  attention_values:
    kernel: nbxtune.kernels.bmm:product_kernel
    call: nbxtune.kernels.bmm:bmm
    reference: nbxtune.kernels.bmm:reference
    baseline: nbxtune.kernels.bmm:baseline
    inputs:
      a: [batch, M, K]
      b: [batch, K, N]
    dtype: [fp16]
    key: [batch, M, N, K]
    shapes:
      - {M: 256, N: 24, K: [256, 576], batch: *heads, "H,W": *tiles}
    grid: *product_grid
    where: *attention_where
    rehearsal:
      shapes: [{batch: 2, M: 32, N: 24, K: 40}]
      grid: *small_product_grid
      where: []

  avg_pool2d:
    kernel: nbxtune.kernels.avg_pool2d:avg_pool2d_kernel
    call: nbxtune.kernels.avg_pool2d:avg_pool2d
    reference: nbxtune.kernels.avg_pool2d:reference
    baseline: nbxtune.kernels.avg_pool2d:baseline
    inputs:
      x: {shape: [1, C, H, W], layout: channels_last}
      kernel_size: window
      stride: 2
      padding: window - 2
    dtype: [fp16]
    key: {C: channel_count, H: in_h, W: in_w, window: TAPS_H}   # as the kernel names them
    shapes:
      # Halving a feature map, with plain 2x2 windows and with overlapping, padded 3x3 ones.
      - {C: 64, window: [2, 3], "H,W": *tiles}
    grid:
      BLOCK_PIXELS: [8, 16, 32, 64, 128]
      BLOCK_CHANNELS: [32, 64]
      num_warps: [2, 4, 8]
    where:
      # From half a 16-byte load to two of them, for each thread and tap.
      - BLOCK_PIXELS * BLOCK_CHANNELS >= 128 * num_warps
      - BLOCK_PIXELS * BLOCK_CHANNELS <= 512 * num_warps
    rehearsal:
      shapes: [{C: 8, window: [2, 3], H: 10, W: 8}]
      grid: {BLOCK_PIXELS: [32, 64], BLOCK_CHANNELS: [8, 16], num_warps: [4]}
      where: []
