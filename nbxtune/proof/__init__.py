"""Inputs, guarded memory and the comparison with the oracle."""
