"""Runs functions in worker processes, here or on a Ray cluster, and ends those that pass a deadline."""
