import operator
import pickle
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbxtune.model.expressions import Expression, ExpressionError

VALUES = {"M": 1000, "N": 64, "mode": "ieee", "dtype": "fp16", "x": SimpleNamespace(shape=(2, 3, 5))}
OPERATIONS = {
    "({} + {})": operator.add,
    "({} - {})": operator.sub,
    "({} * {})": operator.mul,
    "({} // (abs({}) + 1))": lambda a, b: a // (abs(b) + 1),
    "({} % (abs({}) + 1))": lambda a, b: a % (abs(b) + 1),
    "({} <= {})": operator.le,
    "({} and {})": lambda a, b: a and b,
    "({} or {})": lambda a, b: a or b,
    "min({}, {})": min,
}


def combine(form, left, right):
    return form.format(left[0], right[0]), OPERATIONS[form](left[1], right[1])


texts_with_values = st.recursive(
    st.integers(-99, 99).map(lambda number: (str(number), number))
    | st.sampled_from([("M", 1000), ("N", 64)]),
    lambda parts: st.builds(combine, st.sampled_from(list(OPERATIONS)), parts, parts),
    max_leaves=12,
)
TOKENS = [
    "M",
    "mode",
    "x",
    ".shape",
    "[",
    "]",
    "(",
    ")",
    ",",
    "0",
    "999",
    "1e308",
    "-",
    "**",
    "<<",
    "*",
    "/",
    "%",
]
TOKENS += ["'a'", "<", " in ", " not ", "cdiv", "next_pow2", "null", "\0", "\\"]


@given(texts_with_values)
def test_agrees_with_python_also_after_pickling_and_substitution(case):
    text, value = case
    expression = Expression.parse(text)
    assert pickle.loads(pickle.dumps(expression)).evaluate(VALUES) == value
    assert expression.substitute({"M": Expression.parse("K + 1")}).evaluate({"K": 999, "N": 64}) == value


@settings(max_examples=500)
@given(st.lists(st.sampled_from(TOKENS), max_size=6).map("".join) | st.text(max_size=10))
def test_any_text_gives_a_value_or_an_expression_error(text):
    try:
        value = Expression.parse(text).evaluate(VALUES)
    except ExpressionError as error:
        assert str(error).startswith("cannot ")
    else:
        assert isinstance(value, int | float | str | SimpleNamespace | None)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("cdiv(M, N)", 16),
        ("next_pow2(M)", 1024),
        ("next_pow2(N)", 64),
        ("max(M, N, 2000)", 2000),
        ("x.shape[-1] * x.shape[0]", 10),
        ("N ** -0.5", 0.125),
        ("1 < N < M", True),
        ("1 < M < N", False),
        ("N in (32, 64)", True),
        ("mode != 'tf32'", True),
        ("dtype in ['torch.float16', 'bf16']", True),
        ("1 if not false else null", 1),
        ("N == 64 or 1 / 0", True),
        ("  1_000 +\n 1 ", 1001),
    ],
)
def test_values(text, value):
    assert Expression.parse(text).evaluate(VALUES) == value


def test_names_leave_out_functions_and_constants():
    assert Expression.parse("cdiv(M, x.shape[i]) > 1 and true").names == {"M", "x", "i"}


def test_the_canonical_form_ignores_spelling_only():
    forms = [Expression.parse(text).canonical for text in ("2*M+1", "( 2 * M ) + 0x1", "2*(M+1)")]
    assert forms[0] == forms[1] == "BinOp(BinOp(2,Mult(),M),Add(),1)" != forms[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os')", "not a function"),
        ("x.__class__", "not allowed"),
        ("[M for M in x]", "not allowed"),
        ("lambda: 1", "not allowed"),
        ("ceildiv(M, 2)", "Did you mean 'cdiv'"),
        ("cdiv(M)", "Give it 2"),
        ("M = 1", "Write =="),
        ("M && N", "Write `and`"),
        ("2^10", r"Write \*\*"),
        ("min(M", "quote"),
        ("dtype == 'fp61'", "not a dtype"),
        ("m + 1", "Did you mean 'M'"),
        ("M % 0", "divides by zero"),
        ("9 ** 9 ** 9", "bits"),
        ("1 << 10 ** 12", "bits"),
        ("2 ** 200 * 2 ** 200", "bits"),
        ("9" * 99, "bits"),
        ("mode * 10 ** 9", "not a number"),
        ("'%9999999999d' % 1", "not a number"),
        ("(-1) ** 0.5", "root"),
        ("-" * 1500 + "1", "deep"),
        ("1+" * 900 + "1", "deep"),
        ("M" * 3000, "long"),
        ("x.shape[3]", "range"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes(text, message):
    with pytest.raises(ExpressionError, match=message):
        Expression.parse(text).evaluate(VALUES)
