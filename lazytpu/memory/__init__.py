"""Transforms of a step's function that make it fit: recomputation, and tiled losses."""
