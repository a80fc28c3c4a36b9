"""The small expression language of campaigns.

The text is parsed as Python and turned once into nested closures, so that evaluating is quick and nothing
but the operations listed here can ever run.
"""

from __future__ import annotations

import ast
import copy
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

from nbxtune.model.dtypes import DTYPES, dtype_name
from nbxtune.model.errors import UsageError, did_you_mean
from nbxtune.model.keys import next_pow2

MAX_LENGTH = 2000
MAX_DEPTH = 64
MAX_BITS = 256

_Run: TypeAlias = Callable[[Mapping[str, Any]], Any]


class ExpressionError(UsageError, ValueError):
    """An expression that cannot be read, or cannot be evaluated with the values given."""


@dataclass(frozen=True)
class Expression:
    text: str
    names: frozenset[str] = field(compare=False, repr=False)
    tree: ast.expr = field(compare=False, repr=False)
    _run: _Run = field(compare=False, repr=False)

    @staticmethod
    @lru_cache(maxsize=4096)
    def parse(text: str) -> Expression:
        text = " ".join(text.strip().splitlines())
        if len(text) > MAX_LENGTH:
            raise ExpressionError(f"`{text[:40]}...` is over {MAX_LENGTH} characters long. Split it up.")
        try:
            tree = _read(text)
            names: set[str] = set()
            run = _build(tree, names)
        except ExpressionError as error:
            raise ExpressionError(f"cannot read `{text}`: {error}") from None
        return Expression(text, frozenset(names), tree, run)

    def evaluate(self, values: Mapping[str, object]) -> Any:
        try:
            return self._run(values)
        except KeyError as error:
            name = str(error.args[0])
            problem = f"the name {name!r} is unknown. {did_you_mean(name, values)}".rstrip()
        except ZeroDivisionError:
            problem = "it divides by zero. Guard the division with `and`, or leave that value out."
        except OverflowError:
            problem = f"a number grows past {MAX_BITS} bits. Use smaller values."
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            problem = f"{error}. Check the values that it is given."
        raise ExpressionError(f"cannot evaluate `{self.text}`: {problem}")

    @property
    def is_name(self) -> bool:
        return isinstance(self.tree, ast.Name) and bool(self.names)

    @property
    def arithmetic_names(self) -> frozenset[str]:
        """The names whose values must be numbers."""
        return self.names.intersection(
            child.id
            for node in ast.walk(self.tree)
            if isinstance(node, ast.BinOp | ast.Call)
            for child in ast.iter_child_nodes(node)
            if isinstance(child, ast.Name)
        )

    @property
    def first_tensor_use(self) -> str | None:
        """The text of a part that reads a tensor, such as `x.shape[0]`, or None if there is none."""
        uses = (
            node
            for node in ast.walk(self.tree)
            if any(isinstance(child, ast.Attribute) for child in ast.iter_child_nodes(node))
        )
        return next(map(ast.unparse, uses), None)

    @property
    def whole_numbers(self) -> frozenset[int]:
        constants = (node.value for node in ast.walk(self.tree) if isinstance(node, ast.Constant))
        return frozenset(value for value in constants if type(value) is int)

    @property
    def canonical(self) -> str:
        """A spelling that is the same whatever the spacing, the brackets and the version of Python."""
        return _canonical(self.tree)

    def substitute(self, replacements: Mapping[str, Expression]) -> Expression:
        """Replaces names, or dimensions such as `x.shape[0]`, with other expressions."""
        used = {text: new.tree for text, new in replacements.items() if text.partition(".")[0] in self.names}
        return Expression.parse(ast.unparse(_Substitute(used).visit(_read(self.text)))) if used else self

    def python(self, value_of: Callable[[str], str | None], constant: Callable[[Any], str]) -> str | None:
        """Returns the expression as Python source, or None if `value_of` lacks one of its names.

        `constant` returns the source for a function that it calls.
        """
        values = {name: source for name in self.names if (source := value_of(name))}
        if values.keys() != self.names:
            return None
        return f"({ast.unparse(_AsPython(values, constant).visit(copy.deepcopy(self.tree)))})"

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Callable[[str], Expression], tuple[str]]:
        return Expression.parse, (self.text,)


class _Substitute(ast.NodeTransformer):
    def __init__(self, trees: Mapping[str, ast.expr]) -> None:
        self._trees = trees

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._trees.get(node.id, node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return self._trees.get(ast.unparse(node)) or self.generic_visit(node)


class _AsPython(ast.NodeTransformer):
    def __init__(self, values: Mapping[str, str], constant: Callable[[Any], str]) -> None:
        self._values, self._constant = values, constant

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else _parsed(self._values[node.id])

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        match self.generic_visit(node):
            case ast.Subscript(ast.Tuple(items), ast.Constant(int(at))) if at < len(items):
                return items[at]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.Pow | ast.LShift):
            # These can take any time and memory, so they keep their limits.
            return self._call(_ARITHMETIC[type(node.op)], [node.left, node.right])
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, ast.Name):
            return self.generic_visit(node)
        if node.func.id == "cdiv":
            top, bottom = (ast.unparse(self.visit(each)) for each in node.args)
            return _parsed(f"-(-({top}) // ({bottom}))")
        return self._call(_FUNCTIONS[node.func.id][0], node.args)

    def _call(self, function: Callable[..., Any], arguments: list[ast.expr]) -> ast.expr:
        return ast.Call(_parsed(self._constant(function)), [self.visit(each) for each in arguments], [])


def _parsed(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _canonical(node: ast.AST) -> str:
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.Name):
        return node.id
    label = node.attr if isinstance(node, ast.Attribute) else type(node).__name__
    return f"{label}({','.join(map(_canonical, ast.iter_child_nodes(node)))})"


def _read(text: str) -> ast.expr:
    too_deep = ExpressionError(f"it is nested over {MAX_DEPTH} deep. Split it up.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval").body
    except (RecursionError, MemoryError):
        raise too_deep from None
    except (SyntaxError, ValueError):
        raise ExpressionError(_syntax_advice(text)) from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return tree
    raise too_deep


def _syntax_advice(text: str) -> str:
    if text.count("(") != text.count(")"):
        return "its brackets do not match. Inside [ ] or { }, quote an expression that holds a comma."
    if "&&" in text or "||" in text:
        return "&& and || are not operators. Write `and` and `or`."
    if "=" in text and not any(sign in text for sign in ("==", "<=", ">=", "!=")):
        return "= is not a comparison. Write ==."
    return "it is not an expression. Write it like `cdiv(M, 64) * 2` or `N % 16 == 0`."


def _bounded(number: Any) -> Any:
    if isinstance(number, int) and number.bit_length() > MAX_BITS:
        raise OverflowError
    return number


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and exponent > MAX_BITS:
        raise OverflowError
    result = base**exponent
    if isinstance(result, complex):
        raise ValueError(f"{base} has no real root")
    return _bounded(result)


def _shift_left(number: Any, bits: Any) -> Any:
    return _bounded(number << min(bits, MAX_BITS + 1))


def _next_pow2(size: Any) -> int:
    return next_pow2(math.ceil(_number(size)))


def _number(value: Any) -> Any:
    if not isinstance(value, int | float):
        raise TypeError(f"{value!r} is not a number")
    return value


def _tuple(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        raise TypeError(f"a value of type {type(value).__name__} is indexed, and only a tuple can be")
    return value


_CONSTANTS = {"true": True, "false": False, "null": None}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda left, right: _bounded(left * right),
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.LShift: _shift_left,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
}
_UNARY: dict[type, Callable[[Any], Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
# Each with the number of arguments that it takes; None is two or more.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], int | None]] = {
    "min": (min, None),
    "max": (max, None),
    "abs": (abs, 1),
    "cdiv": (lambda top, bottom: -(-top // bottom), 2),
    "next_pow2": (_next_pow2, 1),
}


def _build(node: ast.expr, names: set[str]) -> _Run:
    """Builds the closure that evaluates `node`, and adds the names that it reads to `names`."""
    match node:
        case ast.Constant(value=int() | float() | str() | None as value):
            if isinstance(value, int) and value.bit_length() > MAX_BITS:
                raise ExpressionError(f"a number has over {MAX_BITS} bits. Use a smaller one.")
            return lambda _: value
        case ast.Name(id=name) if name in _CONSTANTS:
            return lambda _: _CONSTANTS[name]
        case ast.Name(id=name):
            names.add(name)
            return operator.itemgetter(name)
        case ast.Tuple():
            raise ExpressionError("it holds several values. For a list, write it like [16, 32].")
        case ast.BinOp(op=ast.BitXor()):
            raise ExpressionError("^ is not a power. Write **.")
        case ast.BinOp(op=op) if type(op) in _ARITHMETIC:
            apply, left, right = _ARITHMETIC[type(op)], _build(node.left, names), _build(node.right, names)
            return lambda values: apply(_number(left(values)), _number(right(values)))
        case ast.UnaryOp(op=op) if type(op) in _UNARY:
            unary, operand = _UNARY[type(op)], _build(node.operand, names)
            return lambda values: unary(operand(values))
        case ast.BoolOp():
            return _logic(isinstance(node.op, ast.Or), [_build(term, names) for term in node.values])
        case ast.Compare() if all(type(op) in _COMPARISONS for op in node.ops):
            return _comparison(node, names)
        case ast.IfExp():
            test, then, otherwise = (_build(part, names) for part in (node.test, node.body, node.orelse))
            return lambda values: then(values) if test(values) else otherwise(values)
        case ast.Subscript(value=ast.Attribute(value=ast.Name() | ast.Subscript() as owner, attr="shape")):
            tensor, axis = _build(owner, names), _build(node.slice, names)
            return lambda values: tensor(values).shape[axis(values)]
        case ast.Subscript(value=ast.Name() as owner):
            items, place = _build(owner, names), _build(node.slice, names)
            return lambda values: _tuple(items(values))[place(values)]
        case ast.Call(func=ast.Attribute(value=ast.Name() as owner, attr="numel"), args=[], keywords=[]):
            tensor = _build(owner, names)
            return lambda values: tensor(values).numel()
        case ast.Call(func=ast.Attribute(value=ast.Name() as owner, attr="stride"), args=[dim], keywords=[]):
            tensor, axis = _build(owner, names), _build(dim, names)
            return lambda values: tensor(values).stride(axis(values))
        case ast.Call(keywords=[]):
            return _call(ast.unparse(node.func), [_build(argument, names) for argument in node.args])
    raise ExpressionError(
        f"`{ast.unparse(node)}` is not allowed. "
        f"Use arithmetic, comparisons, x.shape[i], and, or, not, {', '.join(_FUNCTIONS)}."
    )


def _logic(stop_at: bool, terms: list[_Run]) -> _Run:
    """Builds `or` if `stop_at` is true, and `and` otherwise."""

    def run(values: Mapping[str, Any]) -> Any:
        for term in terms:
            if bool(result := term(values)) is stop_at:
                break
        return result

    return run


def _comparison(node: ast.Compare, names: set[str]) -> _Run:
    sides = [node.left, *node.comparators]
    if any(isinstance(side, ast.Name) and side.id == "dtype" for side in sides):
        _respell_dtypes(sides)
    links, left = [], _build(node.left, names)
    for op, side in zip(node.ops, node.comparators, strict=True):
        right = _choices(side, names) if isinstance(op, ast.In | ast.NotIn) else _build(side, names)
        links.append((_COMPARISONS[type(op)], right))

    def run(values: Mapping[str, Any]) -> bool:
        # Each side is evaluated once, or nested chains would cost twice as much at every level.
        before = left(values)
        for compare, side in links:
            after = side(values)
            if not compare(before, after):
                return False
            before = after
        return True

    return run


def _respell_dtypes(sides: list[ast.expr]) -> None:
    """Makes `dtype == 'float16'` hold for fp16, and refuses a spelling that could never match."""
    for node in (choice for side in sides for choice in getattr(side, "elts", [side])):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if (name := dtype_name(node.value)) is None:
                raise ExpressionError(f"{node.value!r} is not a dtype. {did_you_mean(node.value, DTYPES)}")
            node.value = name


def _choices(node: ast.expr, names: set[str]) -> _Run:
    if not isinstance(node, ast.Tuple | ast.List | ast.Set):
        raise ExpressionError("`in` needs its choices listed. Write it like `N in (64, 128)`.")
    choices = [_build(choice, names) for choice in node.elts]
    return lambda values: [choice(values) for choice in choices]


def _call(name: str, arguments: list[_Run]) -> _Run:
    if name not in _FUNCTIONS:
        raise ExpressionError(f"{name!r} is not a function. {did_you_mean(name, _FUNCTIONS)}")
    function, count = _FUNCTIONS[name]
    if len(arguments) < 2 if count is None else len(arguments) != count:
        raise ExpressionError(f"{name} is given {len(arguments)} values. Give it {count or '2 or more'}.")
    return lambda values: function(*[_number(argument(values)) for argument in arguments])
