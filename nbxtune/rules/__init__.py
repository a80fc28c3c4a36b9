"""The rules, each a pure decision."""
