"""Makes the right config the slow one, so that a tuner which trusts its clock picks a wrong one."""

import triton
import triton.language as tl


def detour(tensor):
    """Steps that cost a few times what a small kernel does."""
    return 600 if tensor.is_cuda else 100


@triton.jit
def dawdle(values, steps):
    """Returns `values`, after work that the compiler cannot drop."""
    state = tl.program_id(0).to(tl.float32) + 1.0
    for _ in range(steps):
        state = tl.sqrt(state + 2.0)
    return tl.where(state < 0, values + 1, values)
