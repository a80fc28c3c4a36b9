"""Imports the code that a campaign names, and calls it. Only worker processes use this package."""
