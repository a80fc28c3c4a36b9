"""Plain data that every other package shares: keys, plans, verdicts, events and expressions."""
