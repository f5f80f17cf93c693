"""Fits autograd's engine, activation checkpoints and optimizers to the device."""
