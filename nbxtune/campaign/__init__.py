"""Turns a campaign file into typed specs. Start at `load`."""
