"""Timing and memory readings; the only code that names a vendor."""
