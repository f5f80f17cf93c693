"""Runs steps that differ only in sizes in one program, which is padded to a bound."""
