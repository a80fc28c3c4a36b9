"""The command line: reads the flags, calls the packages below, and prints the result."""
