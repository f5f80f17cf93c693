"""`jit`: runs a function under observation until it repeats, and then does its work without it.

`tracing` follows the Python of one run, and `observing` its ops. What the run read becomes
`guards`, and what it did becomes one of `plans`, which performs it again while the guards hold.
"""
