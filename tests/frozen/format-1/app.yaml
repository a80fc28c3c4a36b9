# The Triton launches of: python app.py
#
# Winners are `agreed`: they match the program's own config. To have a kernel's `certified`, give it
#   reference: file.py:function
# which takes the kernel's arguments by name, and writes its outputs in plain torch.

kernels:
  gather_kernel:
    kernel: app.py:gather_kernel
    captured:
      folder: app.launches
      script: app.py
      keys:
        - {dtype: fp32, key: {n: 300}, calls: 1,
           recordings: ["2b0b232a95"]}
        - {dtype: fp16, key: {n: 100}, calls: 1,
           recordings: ["db97d304f0"]}
