"""Updates that a failed check undoes as a whole."""
