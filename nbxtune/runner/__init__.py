"""Sweeps and certifies: plans the work, decides, and records."""
