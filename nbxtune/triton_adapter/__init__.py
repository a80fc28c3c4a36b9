"""The only code that touches Triton's internals. `versions` lists them."""

from nbxtune.triton_adapter import versions

# Before the modules here import those internals, so that a missing one is explained.
versions.require("launching")
