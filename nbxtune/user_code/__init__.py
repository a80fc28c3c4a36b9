"""Imports the code that a campaign names, and calls it. The main process of a sweep never does so."""
