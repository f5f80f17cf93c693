"""`jit`: runs a function under observation until it repeats, and then does its work without it.

`guards` finds what a call may read. `observing` turns one run into a transcript of events, and
`plans` performs them again. They put the function's ops on the tape, so the barrier that follows
hands the executor the very step that the function would have made.
"""
