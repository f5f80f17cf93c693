"""Compiles and runs StableHLO text. The only package that imports jax, and only on first use."""
