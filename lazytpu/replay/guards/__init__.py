"""Finds the Python state that a call may read or write, and checks it before a replay."""
