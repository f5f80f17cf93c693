"""Kernels and overrides that decide which ops reach the recording."""
