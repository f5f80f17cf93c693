"""Watches one run of a function, and notes what it reads and does."""
