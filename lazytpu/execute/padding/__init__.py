"""Runs steps that differ only in sizes in one padded program."""
