"""Mathematics on values, which several rules share. It knows nothing of aten."""
