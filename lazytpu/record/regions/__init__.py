"""Regions of `torch.compile`, each recorded as one op."""
