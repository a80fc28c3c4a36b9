"""Fills Triton's own caches, so that a program starts tuned and compiled without nbxtune."""
