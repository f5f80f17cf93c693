"""The lowering rules, one family to a file. Every file here is imported."""
