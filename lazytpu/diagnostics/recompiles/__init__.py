"""Finds what made a step differ from an earlier one, and says it in the user's terms."""
