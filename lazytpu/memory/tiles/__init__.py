"""Computes a wide product, such as logits, and what follows from it, a tile of rows at a time."""
