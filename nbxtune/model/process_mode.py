"""Tells `lookup` and `serve` that this process is tuning or capturing, and so must not apply winners."""

in_worker = False
"""While true, `lookup` answers with its default, so that the config to beat is not the last winner."""

is_capturing = False
"""While either is true, `serve` does nothing: every launch already has a handler."""
