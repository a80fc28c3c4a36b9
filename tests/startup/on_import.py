"""Patches modules as they are imported, since importing them at start-up would load Triton too early.

nbxtune's own `after_import` is not used, since this also runs in programs that must not import nbxtune.
"""

import sys
from importlib.machinery import PathFinder


def install(patches):
    """Calls `patches[name](module)` for each named module: now if it is imported, or else when it is."""
    for name in patches.keys() & sys.modules.keys():
        patches[name](sys.modules[name])
    sys.meta_path.insert(0, _Finder(patches))


class _Finder:
    def __init__(self, patches):
        self._patches = patches

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in self._patches else None
        if spec:
            load = spec.loader.exec_module

            def load_and_patch(module):
                load(module)
                self._patches[name](module)

            spec.loader.exec_module = load_and_patch
        return spec
