"""Checks lazytpu against eager CPU on PyTorch's OpInfo database. See `python -m conformance -h`."""
