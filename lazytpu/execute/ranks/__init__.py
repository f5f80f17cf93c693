"""Runs steps that have collectives, where each rank is a process with one chip.

Ranks can only exchange data in a program that all of them run. XLA may order or drop the
collectives of differing programs differently. So ranks compare what they have pending, and share as
much as they have in common: at best the whole step, at least the bare collectives. Each runs the
rest alone.
"""
