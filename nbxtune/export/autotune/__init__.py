"""Exports the shortest list of `triton.Config` that is nearly as fast as the best on every key."""
