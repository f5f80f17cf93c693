"""Tensor objects: their classes, and their moves between devices and processes."""
