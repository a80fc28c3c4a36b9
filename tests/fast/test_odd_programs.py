"""Programs that wrap, change or copy their kernels in unusual ways, on the recording card."""

import sys

import pytest

pytestmark = pytest.mark.triton

START = """
import contextlib, copy, gc, json, nbxtune, sys, threading, torch, triton, triton.language as tl, weakref
from nbxtune.serving.server import Server
from nbxtune.triton_adapter.fast import allowance, direct, tree
from tests.fast.recording_card import Card

is_on_card, card, x = direct.is_on_card, Card(), torch.zeros(64)
allowance.FREE_PATHS = 16

def new_kernel():
    @triton.jit
    def kernel(x, n, *, BLOCK: tl.constexpr = 16, EVEN: tl.constexpr = 0):
        pass
    return kernel

def tuned(kernel, *blocks, kind=triton.Config):
    configs = [kind({"BLOCK": block}) for block in blocks]
    return triton.autotune(configs, ["n"], do_bench=lambda call, quantiles: [1] * 3)(kernel)

def with_even(kernel):
    return triton.heuristics({"EVEN": lambda given: given["n"] % 2 == 0})(kernel)

def counted(owner, name):
    stock, calls = getattr(owner, name), []
    setattr(owner, name, lambda *given: calls.append(None) or stock(*given))
    return calls
"""
STEPS = """
class Duck:
    def __init__(self, fn):
        self.fn, self.arg_names = fn, fn.arg_names
    def run(self, *args, **kwargs):
        return self.fn.run(*args, **kwargs)

class WithoutFn(triton.KernelInterface):
    def __init__(self, inner):
        self.run, self.arg_names = inner.run, inner.arg_names

class OwnConfig(triton.Config):
    pass

def launching(kernel):
    return lambda step: kernel[(1,)](x, 64)

def new_wrapper(kernel):
    return lambda step: with_even(kernel)[(1,)](x, 64)

def new_wrapper_used_twice(kernel):
    return lambda step: list(map(launching(with_even(kernel)), range(2)))

def other_configs(kernel):
    kernel = tuned(kernel, 16)
    def launch(step):
        kernel.configs = [triton.Config({"BLOCK": 16 << step // 2 % 2})]
        kernel[(1,)](x, 64)
    return launch

def new_pre_hook(kernel):
    kernel = tuned(kernel, 16)
    def launch(step):
        kernel.configs[0].pre_hook = lambda given: card.launches.append(step)
        kernel[(1,)](x, 64)
    return launch

def failing(kernel):
    def launch(step):
        with contextlib.suppress(ZeroDivisionError):
            kernel[lambda meta: (1 // (step > 200),)](x, 64)
    return launch

def nested_serving(kernel):
    def launch(step):
        with nbxtune.serve("nearest") if is_served and step // 2 % 2 else contextlib.nullcontext():
            kernel[(1,)](x, 64)
    return launch

programs = {
    "keyword only": launching,
    "duck": lambda kernel: launching(tuned(Duck(kernel), 16, 32)),
    "without fn": lambda kernel: launching(with_even(WithoutFn(kernel))),
    "own config class": lambda kernel: launching(tuned(kernel, 16, 32, kind=OwnConfig)),
    **{each.__name__: each for each in (
        new_wrapper, new_wrapper_used_twice, other_configs, new_pre_hook, failing, nested_serving
    )},
}
written, looked_up = counted(tree.Path, "__init__"), counted(Server, "find")
through_triton, found = counted(triton.runtime.jit, "compute_cache_key"), {}
for name, program in programs.items():
    launches = []
    for is_served in (False, True):
        for each in (card.launches, written, looked_up, through_triton):
            each.clear()
        with nbxtune.serve() if is_served else contextlib.nullcontext():
            list(map(program(new_kernel()), range(300)))
        launches.append(list(card.launches))
    found[name] = {
        "is alike": bool(launches[0]) and launches[0] == launches[1],
        "written": len(written), "looked up": len(looked_up), "through Triton": len(through_triton),
    }
print(json.dumps(found))
"""


def run(project, source, *arguments, **options):
    program = project.write("odd.py", START + source)
    return project.run(
        program, *arguments, command=[sys.executable], env={"TRITON_INTERPRET": "0"}, **options
    )


def test_they_launch_the_same_and_no_slow_work_is_repeated(project):
    found = run(project, STEPS).json
    assert [name for name, each in found.items() if not each["is alike"]] == []
    # Each program has 300 steps.
    assert [name for name, each in found.items() if each["written"] > 50] == []
    assert [name for name, each in found.items() if each["looked up"] > 50 and "nested" not in name] == []
    direct = ("keyword only", "own config class", "new_wrapper", "new_pre_hook", "nested_serving")
    assert [name for name in direct if found[name]["through Triton"] > 10] == []
    assert found["failing"]["through Triton"] < 210


COUNTED = """
kernel = new_kernel()
for n in range(12):
    for _ in range(3):
        kernel[(1,)](x, 64, BLOCK=n)
for programs in (1, 0) * 10:
    with_even(kernel)[(programs,)](x, 64)
    with_even(kernel)[lambda meta: (programs,)](x[:programs], 64)
"""


@pytest.mark.parametrize(("is_fast", "printed"), [("1", 1), ("0", 3)])
def test_a_kernel_prints_a_few_misses_and_all_are_counted(project, is_fast, printed):
    project.environment["NBXTUNE_FAST_LAUNCH"] = is_fast
    program = project.write("odd.py", START + COUNTED)
    done = project.run("run", "--", sys.executable, program, env={"TRITON_INTERPRET": "0"})
    *_, last = lines = done.lines("MISS")
    assert len(lines) == printed and ("Further misses like this" in last) == (printed == 3)
    assert "0 hits, 56 misses" in done.lines("SUMMARY")[0]


DEFAULT_DEVICE = """
from torch.utils._device import DeviceContext

kernel, devices = new_kernel(), []

def grid(meta):
    devices.append(torch.empty(0).device.type)
    return (1,)

with nbxtune.serve(), torch.device("meta"):
    for tensor in [x, x[1:], x.int()] * 3:
        kernel[grid](tensor, 64)
    is_alike = card.launches[:3] == card.launches[6:] and len({each[0] for each in card.launches}) == 3
    reads = counted(DeviceContext, "__torch_function__")
    kernel[(1,)](x, 64), kernel[(1,)](x, 64), reads.clear(), kernel[(1,)](x, 64)
    print(json.dumps([is_alike, sorted(set(devices)), len(reads)]))
"""


def test_a_default_device_slows_few_reads_and_still_holds_in_a_grid_function(project):
    assert run(project, DEFAULT_DEVICE).json == [True, ["meta"], 1]


KEEPING = """
from nbxtune.triton_adapter.launch import Launch
from nbxtune.triton_adapter.picks import Picks
from nbxtune.triton_adapter.winner import Winner
from nbxtune.triton_adapter import intercept

kernel, kept, tensors = new_kernel(), [], []
own = kernel[(1,)](x, 64, BLOCK=16)
for _ in range(100):
    launch = Launch(kernel, (torch.zeros(64), 64), {"BLOCK": 16, "grid": (1,), "warmup": False})
    kept.append(Winner(launch, {"BLOCK": 64}).serve(Picks(), intercept.stock_run(kernel), launch))
    tensors.append(weakref.ref(launch.args[0]))
# Triton's compiler leaves a reference cycle around the launch that it compiled for.
gc.collect()
assert sum(each() is not None for each in tensors) <= 16
for each in (kept[0], copy.copy(kept[-1])):
    assert isinstance(each, triton.compiler.CompiledKernel) and each.hash != own.hash
    each.note = "libraries add attributes"
    each[1, 1, 1](x, 64, 16, 0)
    assert card.launches[-1][0] == own.hash and each.function == own.function
"""


def test_a_kept_binary_of_a_winner_passes_for_tritons_and_frees_its_tensors(project):
    run(project, KEEPING)


OTHER_CARD = """
class Placed(torch.Tensor):
    is_cuda = True

    def get_device(self):
        return self.card

def placed(index):
    tensor = x.as_subclass(Placed)
    tensor.card = index
    return tensor

kernel, direct.is_on_card = new_kernel(), is_on_card
card.passed = lambda kind, value: type(value) is int
with nbxtune.serve():
    for card.device, index in [(0, 0), (0, 1), (1, 1), (1, 0)] * 3:
        kernel[(1,)](placed(index), 64)
print(json.dumps([launch[-1][0] for launch in card.launches[-4:]]))
"""


def test_only_a_tensor_on_the_current_card_is_passed_as_an_address_that_triton_does_not_check(project):
    assert run(project, OTHER_CARD).json == [True, False, True, False]


JUST_WRITTEN = """
from nbxtune.devices import discovery
from nbxtune.guards.stored_winners import StoredWinners
from pathlib import Path

kernel, servers, found = new_kernel(), counted(Server, "__init__"), []
note = StoredWinners(Path("fresh"), Server.device_of(kernel), discovery.triton_version()).folder / "note"
note.parent.mkdir(parents=True)
for text in "aaabb":
    note.write_text(text)
    with nbxtune.serve(store="fresh"):
        kernel[(1,)](x, 64)
    found.append(len(servers))
print(json.dumps(found))
"""


def test_serving_starts_afresh_on_a_store_that_was_just_written_only_if_its_content_is_new(project):
    assert run(project, JUST_WRITTEN).json == [1, 1, 1, 2, 2]
