"""Hands stored winners to programs."""
