"""Follows a run of Python, instruction by instruction, and reports what each one reads and does."""
