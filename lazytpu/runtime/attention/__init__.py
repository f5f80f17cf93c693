"""Attention kernels as JAX functions: cuDNN's and a Triton kernel for GPUs, and splash for TPUs."""
