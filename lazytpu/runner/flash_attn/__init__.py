"""The `flash_attn` package, for scripts under `run`. Names and arguments are those of its 2.8."""
