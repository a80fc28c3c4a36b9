"""Turns a campaign file into a typed plan."""
