"""Rewrites instructions so that one program serves all sizes up to a bound."""
