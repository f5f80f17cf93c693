"""Calls that PyTorch would split into many ops, recorded as few."""
