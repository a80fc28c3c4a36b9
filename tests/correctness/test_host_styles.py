"""Inputs, results and effects in the forms that people's host code has. One sweep serves every test here."""

import pytest

from tests.support import Project

HOST_CODE = """
import random, types, library, numpy, torch

def twice(x, config, out=None):
    '''Wrong under a BLOCK of 16, where the one program does not reach the end.'''
    out = torch.zeros_like(x) if out is None else out
    library.scale_kernel[(1,)](x, out, x.numel(), False, config["BLOCK"])
    return out

class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(64))
        self.linear = torch.nn.Linear(64, 64)
        self.state = types.SimpleNamespace(owner=self)

def module_inputs(): return {"x": torch.randn(64), "cache": Cache()}
def module(x, cache, config): twice(cache.state.owner.linear(x).detach(), config, cache.keys)
def module_reference(x, cache): cache.keys.copy_(2 * cache.linear(x).detach())

class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x, config):
        context.config = config
        return 2 * x

    @staticmethod
    def backward(context, dy):
        return twice(dy, context.config), None

def gradient_inputs(): return {"x": torch.randn(64, requires_grad=True), "dy": torch.randn(64)}
def gradient(x, dy, config): (y := Doubling.apply(x, config)).backward(dy); return y
def gradient_reference(x, dy): (y := 2 * x).backward(dy); return y

returned_gradient_inputs = lone_gradient_inputs = gradient_inputs
def returned_gradient(x, dy, config): return twice(dy, config)
def returned_gradient_reference(x, dy): (2 * x).backward(dy); return x.grad
def lone_gradient(x, dy, config): Doubling.apply(x, config).backward(dy)
def lone_gradient_reference(x, dy): (2 * x).backward(dy)

class Batch(dict):
    def weight(self): return self["weight"]

def optimizer_inputs():
    weight = torch.nn.Parameter(torch.randn(64))
    weight.grad, weight.rate = torch.randn(64), torch.tensor(0.5)
    return {"batch": Batch(weight=weight)}

def optimizer(batch, config):
    weight = batch.weight()
    assert isinstance(weight, torch.nn.Parameter)
    weight.data -= weight.rate * twice(weight.grad, config)
    weight.grad = None

def optimizer_reference(batch): batch.weight().data -= batch.weight().grad

def drawing(x, config): return twice(x + torch.rand(64), config)
def drawing_reference(x): return 2 * (x + torch.rand(64))

def noise(own, new, old, plain):
    return torch.rand(64, generator=own) + new.random() + old.rand() + plain.random() + numpy.random.rand()

def generating_inputs():
    own, new, old = torch.Generator(), numpy.random.default_rng(1), numpy.random.RandomState(2)
    return {"x": torch.randn(64), "generators": (own, new, old, random.Random(3))}

def generating(x, generators, config): return twice(x + noise(*generators), config)
def generating_reference(x, generators): return 2 * (x + noise(*generators))

def masking(x, config): return twice(x, config).masked_fill(x < 0, torch.finfo(x.dtype).min)
def masking_reference(x): return (2 * x).masked_fill(x < 0, torch.finfo(x.dtype).min)

def wrapped(x, config): return types.SimpleNamespace(same=x, doubled=twice(x, config).numpy())
def wrapped_reference(x): return types.SimpleNamespace(same=x, doubled=2 * x.numpy())

def planning(x, config): return twice(x.view((torch.empty(2**40, device="meta")[:64] + 1).shape), config)
def planning_reference(x): return 2 * x

def rounding(x, config): return twice(x, config).round().int()
def rounding_reference(x): return (2 * x).int()

def picky(x, config):
    assert len(x) % 2 == 0
    return twice(x, config)

picky_reference = planning_reference
"""
STYLES = [
    "module",
    "gradient",
    "returned_gradient",
    "lone_gradient",
    "optimizer",
    "drawing",
    "generating",
    "masking",
    "wrapped",
    "planning",
]


def kernel(name, **fields):
    has_inputs = f"{name}_inputs" in HOST_CODE
    return {
        "call": f"styles.py:{name}",
        "reference": f"styles.py:{name}_reference",
        "inputs": f"styles.py:{name}_inputs" if has_inputs else {"x": [64]},
        "grid": {"BLOCK": [16, 64]},
        **fields,
    }


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("styles"))
    project.write("styles.py", HOST_CODE)
    kernels = {name: kernel(name) for name in STYLES}
    kernels["rounding"] = kernel("rounding", grid={"BLOCK": 64})
    kernels["picky"] = kernel("picky", inputs={"x": ["n"]}, shapes={"n": 64}, buckets={"n": "pow2"})
    return project.invoke("sweep", project.campaign(**kernels), "--device", "cpu", "-k", expect=3)


@pytest.mark.parametrize("style", STYLES)
def test_the_right_config_wins_and_the_wrong_one_is_screened_out(swept, style):
    assert swept.verdicts(style) == {16: "screen", 64: "won"}


def test_an_integer_that_rounds_otherwise_is_sent_to_a_tolerance(swept):
    (failed,) = (line for line in swept.lines("FAILED") if "c/rounding" in line)
    assert "integers must be equal" in failed and "set `tolerance: {int32: 1}`" in failed


def test_a_fault_at_a_size_that_nobody_listed_points_to_where(swept):
    (fault,) = swept.lines("FAULT")
    assert "in the proof at n=33" in fault and "rule it out with `where`" in fault
