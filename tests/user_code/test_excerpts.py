"""Functions are taken from a package that cannot be imported."""

import pytest

from nbxtune.user_code.excerpts import Excerpts

MAIN = """
    import engine.settings as settings
    from engine.compiled import quantise
    from .sizes import doubled, needs_a_card

    calls = 0
    raise SystemExit("the whole module was run")


    def launch(n: Missing):
        global calls
        calls += 1
        return doubled(n) + settings.OFFSET + quantise(n) + calls
"""


def test_only_what_a_function_needs_is_run(project):
    project.write("engine/__init__.py", "import absent")
    project.write("engine/main.py", MAIN)
    project.write("engine/settings.py", "OFFSET = 100")
    project.write("engine/sizes.py", "needs_a_card = 1 / 0\ndoubled = lambda n: 2 * n")
    module = Excerpts(project.folder / "engine", {"quantise": lambda n: 1000}).module("main")
    assert [module.launch(5), module.launch(5)] == [1111, 1112]
    with pytest.raises(AttributeError, match=r"engine\.main\.gone does not exist"):
        module.gone()
