"""Patches for generation with transformers. They wait for its import, and need none by the user."""

from lazytpu.integrations.serving import continuous_batching, host_loop  # noqa: F401  for patches
