"""Tells host code that consults the store that it is being tuned, or captured for tuning."""

in_worker = False
"""While true, `lookup` answers with its default, so that the config to beat is not the last winner."""

is_capturing = False
"""While either is true, `serve` does nothing: every launch already has a handler."""
