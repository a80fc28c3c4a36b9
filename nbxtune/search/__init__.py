"""Decides which candidate to sample next."""
