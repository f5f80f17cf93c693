"""The package `torch_xla`, as `python -m lazytpu run` gives it to a script.

`names.py` lists its modules, and where each of their names is defined. Signatures are those of
PyTorch/XLA 2.9, so some parameters are hints that nothing here needs.
"""
