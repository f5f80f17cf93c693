"""`jit`: observes a function until it repeats, and then does its work without running it.

`tracing` follows the Python of one run, and `observing` records what it reads and does. The reads
become `guards`. The rest becomes one of the `plans`, which a replay performs while the guards hold.
"""
