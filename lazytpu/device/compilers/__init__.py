"""Lets PyTorch's own tracers and compilers take device tensors."""
