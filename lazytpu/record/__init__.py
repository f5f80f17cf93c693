"""Records what PyTorch does to device tensors: dispatch, signatures, handlers and bodies."""
