"""Shows events and entries to people and to programs."""
