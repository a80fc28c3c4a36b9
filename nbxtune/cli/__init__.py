"""The commands, which hold no logic."""
