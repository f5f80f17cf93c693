"""Cuts a step into pieces, so that equal pieces share an executable.

It only plans, from the steps seen so far and never from a clock. `execute/` runs the plans.
"""
