"""Ops that are rewritten at the user's call, because they need the host or their CPU operands."""
