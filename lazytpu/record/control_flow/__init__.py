"""Branches, loops and scanned layers, each recorded as one op."""
