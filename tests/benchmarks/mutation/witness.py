"""Looks for an input on which a mutant is plainly wrong, using none of nbxtune's checks.

It fuzzes the mutant in Triton's interpreter, on random sizes of its bucket and on random distributions. A
mutant is wrong if it leaves its tensors, or if it is far from the fp64 reference where the original is close.
"""

import contextlib
import functools
import importlib
import math
import random
import warnings

import numpy
import torch
from subjects import SUBJECTS
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from nbxtune.triton_adapter.interpreter import mend_loop_bounds

TRIES = 40
# Errors are shares of the largest right value.
RIGHT, WRONG = 0.002, 0.02


class WatchedMemory:
    """Stands in for the interpreter's memory. Outside the tensors it reads zero, and writes nothing."""

    def __init__(self, real):
        self.real, self.spans, self.was_left = real, [], False

    def __getattr__(self, name):
        return getattr(self.real, name)

    def load(self, addresses, mask, other, dtype):
        return self.real.load(addresses, self._allowed(addresses, mask), other, dtype)

    def store(self, addresses, values, mask):
        return self.real.store(addresses, values, self._allowed(addresses, mask))

    def _allowed(self, addresses, mask):
        known = numpy.any([(start <= addresses) & (addresses < end) for start, end in self.spans], axis=0)
        self.was_left |= bool((mask & ~known).any())
        return mask & known


@functools.cache
def _memory():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    mend_loop_bounds()
    memory = interpreter._interpreter = WatchedMemory(interpreter._interpreter)
    start_launch = interpreter.GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        memory.spans = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]
        return start_launch(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch
    # This makes torch.empty return NaN, so that a missed store shows.
    torch._C._set_deterministic_algorithms(True)
    return memory


def _fuzzed(shape, rng):
    """Draws from a random family, at a random scale and offset, with outliers at random places."""
    draw = rng.choice([torch.randn, torch.rand, lambda size: torch.randn(size) / torch.rand(size).sqrt()])
    values = draw(shape) * 10 ** rng.choice([0, rng.uniform(-4, 3)])
    values += rng.choice([0, 0, 1, -1]) * 10 ** rng.uniform(-1, 3)
    for _ in range(rng.choice([0, 0, 1, 3])):
        place = tuple(rng.choice([0, size - 1, rng.randrange(size)]) for size in shape)
        values[place] = rng.choice([1, -1]) * 10 ** rng.uniform(1, 4)
    return values.clamp(-6e4, 6e4)


def _inputs(subject, sizes, draw):
    for declared in subject.inputs.values():
        fields = declared if isinstance(declared, dict) else {"shape": declared}
        shape = [sizes.get(size, size) for size in fields["shape"]]
        if "fill" in fields:
            yield torch.randint(*fields["fill"]["randint"], shape)
        elif "layout" in fields:
            yield draw(shape).half().contiguous(memory_format=torch.channels_last)
        else:
            yield draw(shape).half()


def _outputs(result):
    return [each.double() for each in (result if isinstance(result, tuple) else [result])]


def _answer(subject, inputs):
    return _outputs(
        subject.reference(*(each.double() if each.is_floating_point() else each for each in inputs))
    )


def _error(result, answer):
    errors = [
        (out - ref).abs().max() / ref.abs().max() for out, ref in zip(_outputs(result), answer, strict=True)
    ]
    return float(torch.stack(errors).nan_to_num(math.inf).max())


@functools.cache
def _case(name, number):
    """Returns (sizes, inputs, answer), or None if the original kernel is not clearly right on them."""
    subject, rng = SUBJECTS[name], random.Random(f"{name} {number}")
    torch.manual_seed(rng.getrandbits(32))
    sizes = dict(subject.shape)
    for each in subject.bucketed:
        top = 1 << (sizes[each] - 1).bit_length()
        sizes[each] = rng.choice([sizes[each], top, top // 2 + 1, rng.randint(top // 2 + 1, top)])
    inputs = list(_inputs(subject, sizes, functools.partial(_fuzzed, rng=rng)))
    answer = _answer(subject, inputs)
    return (sizes, inputs, answer) if _error(subject.run(None, inputs), answer) < RIGHT else None


def _evidence(mutant, module):
    memory = _memory()
    for sizes, inputs, answer in filter(None, (_case(mutant.subject, number) for number in range(TRIES))):
        memory.was_left = False
        error = _error(module.alone(*inputs), answer)
        if memory.was_left:
            return f"leaves its tensors at {sizes}"
        if error > WRONG:
            return f"is off by {error:.2g} of the largest value at {sizes}"
    return None


def examine(mutant):
    """Returns why the mutant is wrong and whether `allclose` rejects it. None if it is not shown wrong."""
    subject, module = SUBJECTS[mutant.subject], importlib.import_module(mutant.name)
    # A mutant that cannot run at all is no test of a proof.
    with contextlib.suppress(InterpreterError):
        if evidence := _evidence(mutant, module):
            torch.manual_seed(0)
            inputs = list(_inputs(subject, subject.shape, torch.randn))
            pairs = zip(_outputs(module.alone(*inputs)), _answer(subject, inputs), strict=True)
            is_close = all(torch.allclose(out, ref, rtol=1e-2, atol=1e-3) for out, ref in pairs)
            return {"evidence": evidence, "allclose": not is_close}
    return None
