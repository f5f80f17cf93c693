"""Stores the StableHLO that a revision emits, and compares it with another's."""
