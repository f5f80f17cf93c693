"""Turns PyTorch's calls into a recording, and a recording into a launched program."""
