"""Functions of a module of instructions: they rewrite it, check it, or print it."""
