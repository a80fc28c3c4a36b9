"""Plain data that every other package shares: keys, specs, verdicts, events and expressions."""
