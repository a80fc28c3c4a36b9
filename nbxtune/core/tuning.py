"""Tells host code that consults the store that it is being tuned."""

in_worker = False
"""While true, `lookup` answers with its default, so that the config to beat is not the last winner."""
