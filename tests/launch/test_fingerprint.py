import itertools
import runpy

import pytest

from nbxtune.launch.fingerprint import fingerprint

pytestmark = pytest.mark.triton

SOURCE = """
import functools, torch, triton, triton.language as tl
SCALE = tl.constexpr(2)
TABLE = {"steps": [1, 2]}

@triton.jit
def helper(x):
    return x * SCALE

@triton.autotune([triton.Config({"B": 16})], key=[])
@triton.heuristics({"EVEN": lambda a: a["n"] % 2 == 0})
@triton.jit
def kernel(x, n, B: tl.constexpr, EVEN: tl.constexpr):
    tl.store(x, helper(tl.load(x)))

class Grid:
    def of(self, n):
        return (n + 0,)

@functools.cache
def steps():
    return TABLE["steps"]

@torch.no_grad()
def call(x, n=3):
    kernel[Grid().of(n)](x, steps()[0])

def unrelated():
    return 1
"""
_files = itertools.count()


def fingerprint_after(tmp_path, old="", new=""):
    assert old in SOURCE
    file = tmp_path / f"code{next(_files)}.py"
    file.write_text(SOURCE.replace(old, new, 1))
    return fingerprint(runpy.run_path(str(file), run_name=file.stem)["call"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("constexpr(2)", "constexpr(3)"),
        ("x * SCALE", "x + SCALE"),
        ("% 2", "% 4"),
        ("[1, 2]", "[2, 2]"),
        ("n + 0", "n + 1"),
        ("n=3", "n=4"),
    ],
)
def test_a_change_anywhere_in_what_the_call_uses_shows(tmp_path, old, new):
    assert fingerprint_after(tmp_path, old, new) != fingerprint_after(tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import functools", "# A comment.\n\n\nimport functools"),
        ("    return x * SCALE", '    """Words."""\n    return (x*SCALE)  # more'),
        ("return 1", "return 2"),
        ('{"B": 16})]', '{"B": 16}), triton.Config({"B": 32})]'),
    ],
)
def test_place_layout_and_the_config_list_do_not(tmp_path, old, new):
    assert fingerprint_after(tmp_path, old, new) == fingerprint_after(tmp_path)
