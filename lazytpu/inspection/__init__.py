"""Shows what a graph does, why a program is slow, and whether it fits a TPU."""
