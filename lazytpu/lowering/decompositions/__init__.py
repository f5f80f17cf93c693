"""Ops written in terms of other torch ops, where PyTorch has no such form or a worse one."""
