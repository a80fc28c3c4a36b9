"""A name is taken from a script without running the rest of it."""

import ast

from nbxtune.user_code.definitions import needed_for


def test_a_name_may_depend_on_a_star_import():
    script = ast.parse("from math import *\nraise SystemExit\nBLOCK = isqrt(256)")
    scope = {}
    exec(compile(needed_for("BLOCK", script), "script.py", "exec"), scope)
    assert scope["BLOCK"] == 16
