"""Makes the right config the slow one, so that a tuner which trusts its clock picks a wrong one."""

import sys
import types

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


def _count_operations_as_time(device):
    """Stands in for a card's timer: on the wall clock, a busy machine can make any config the slow one."""
    from triton.runtime.interpreter import TensorHandle

    make, seconds = TensorHandle.__init__, 0.0

    def make_and_count(*args, **kwargs):
        nonlocal seconds
        seconds += 20e-6
        make(*args, **kwargs)

    TensorHandle.__init__ = make_and_count
    device.time = types.SimpleNamespace(perf_counter=lambda: seconds)


if rehearsing := sys.modules.get("nbxtune.devices.interpreter"):
    _count_operations_as_time(rehearsing)
