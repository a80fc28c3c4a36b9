"""Bundled Triton kernels, each with a plain-torch reference to be checked against."""
