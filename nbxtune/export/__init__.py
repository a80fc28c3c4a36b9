"""Writes stored winners in other programs' formats, with a module for each row of `formats.py`."""
