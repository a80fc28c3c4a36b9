"""Makes every one-step mutant of a kernel's source, by rules that know nothing of the kernel."""

import ast
import copy
import inspect
from dataclasses import dataclass

from subjects import SUBJECTS

_MODULE = """\
from {module} import *
from subjects import SUBJECTS

{kernel}


def beside_the_original(*inputs, config=None):
    return SUBJECTS["{subject}"].run({kernel_name} if config else None, inputs)


def alone(*inputs, config=None):
    return SUBJECTS["{subject}"].run({kernel_name}, inputs)


def reference(*inputs):
    return SUBJECTS["{subject}"].reference(*inputs)
"""
_STABILISERS = ("peak", "new_peak", "mean", "eps")


@dataclass(frozen=True)
class Mutant:
    name: str
    subject: str
    kind: str
    change: str
    source: str
    """A module with the mutated kernel, and the functions that a campaign needs."""


def _called(node):
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def _with_arguments(call, arguments, keywords=()):
    return ast.unparse(ast.Call(call.func, list(arguments), list(keywords)))


def masks(node):
    if _called(node) in ("tl.load", "tl.store"):
        unmasked = node.args[: 1 if _called(node) == "tl.load" else 2]
        if node.keywords or node.args != unmasked:
            yield _with_arguments(node, unmasked)
    if _called(node) == "tl.where":
        yield ast.unparse(node.args[1])
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        yield from map(ast.unparse, (node.left, node.right))


def bounds(node):
    if isinstance(node, ast.Compare):
        left, right = ast.unparse(node.left), ast.unparse(node.comparators[0])
        if isinstance(node.ops[0], ast.Lt):
            yield from (f"{left} <= {right}", f"{left} < {right} - 1")
        if isinstance(node.ops[0], ast.GtE):
            yield from (f"{left} > {right}", f"{left} >= {right} - 1")
    if _called(node) == "range" and len(node.args) == 3:
        start, stop, step = map(ast.unparse, node.args)
        yield f"range({start}, {stop} - 1, {step})"
        yield f"range({start}, {stop} // {step} * {step}, {step})"
        yield f"range({start} + 1, {stop}, {step})"
    if _called(node) == "tl.cdiv":
        yield "({}) // ({})".format(*map(ast.unparse, node.args))


def fill_values(node):
    if ast.unparse(node) == "-float('inf')":
        yield from ("0.0", "-100.0")
    elif ast.unparse(node) == "float('inf')":
        yield "0.0"
    elif isinstance(node, ast.Constant) and repr(node.value) == "0.0":
        yield "1.0"


def accumulator_types(node):
    if ast.unparse(node) == "tl.float32":
        yield "tl.float16"
    if isinstance(node, ast.FunctionDef):
        yield ast.unparse(node).replace("tl.float32", "tl.float16")


def strides(node):
    if isinstance(node, ast.Name) and "stride" in node.id and isinstance(node.ctx, ast.Load):
        yield f"({node.id} + 1)"


def stabilising_terms(node):
    is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)
    if is_sum and ast.unparse(node.right).startswith(_STABILISERS):
        yield ast.unparse(node.left)
    if _called(node) in ("tl.max", "tl.min"):
        yield _with_arguments(node, node.args).replace(_called(node), "0.0 * tl.sum", 1)
    if _called(node) in ("tl.maximum", "tl.minimum"):
        yield from map(ast.unparse, node.args)
    if isinstance(node, ast.Name) and node.id == "eps":
        yield "(eps * 100)"


RULES = (masks, bounds, fill_values, accumulator_types, strides, stabilising_terms)


def _replaced(kernel, position, text):
    """Returns the source of a kernel in which the node at this position of a walk is `text`."""
    if position == 0:
        return text
    kernel = copy.deepcopy(kernel)
    target = list(ast.walk(kernel))[position]

    class Replace(ast.NodeTransformer):
        def visit(self, node):
            return ast.parse(text, mode="eval").body if node is target else self.generic_visit(node)

    return ast.unparse(Replace().visit(kernel))


def _kernel_of(name):
    definitions = ast.parse(inspect.getsource(SUBJECTS[name].module)).body
    return next(each for each in definitions if getattr(each, "name", "") == SUBJECTS[name].kernel_name)


def _module(name, kernel):
    module, kernel_name = SUBJECTS[name].module.__name__, SUBJECTS[name].kernel_name
    return _MODULE.format(module=module, kernel=kernel, subject=name, kernel_name=kernel_name)


def unchanged(name):
    """Returns the right kernel in a mutant's form. It shows whether the proof rejects everything."""
    return Mutant(f"{name}_0", name, "unchanged", "", _module(name, ast.unparse(_kernel_of(name))))


def mutants_of(name):
    kernel = _kernel_of(name)
    seen = {ast.unparse(kernel)}
    for position, node in enumerate(ast.walk(kernel)):
        for rule, text in ((each, text) for each in RULES for text in each(node)):
            if (mutated := _replaced(kernel, position, text).replace("-0.0", "0.0")) in seen:
                continue
            seen.add(mutated)
            change = f"line {node.lineno}: {ast.unparse(node)} -> {text}" if position else "fp16 throughout"
            kind = rule.__name__.replace("_", " ")
            yield Mutant(f"{name}_{len(seen) - 1}", name, kind, change, _module(name, mutated))
