"""Makes inputs, guards the memory around them, and compares a call's results with the right answer."""
