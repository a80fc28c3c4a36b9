"""Finds and opens devices, times calls on them and reads their memory. All vendor-specific code is here."""
