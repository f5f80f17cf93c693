"""Watches one run of a function, and writes its transcript."""
