"""Trains a small character-level GPT with an ordinary PyTorch loop."""
