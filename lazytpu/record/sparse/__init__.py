"""Sparse tensors: PyTorch's own, whose indices and values are tensors on the device.

Their kernels are dense ops on those. `calls.run` serves each call that has or makes one.
"""
