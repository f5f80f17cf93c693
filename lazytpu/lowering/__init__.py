"""From the IR to StableHLO text."""
