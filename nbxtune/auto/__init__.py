"""`grid: auto`: works out what to search from a kernel's source and its launches."""
