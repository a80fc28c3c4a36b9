"""Exports the winners of neurobrix's own kernels, in the format that its engine loads."""
