"""The pending work: recorded ops, the storages that they touch, and the step that they make."""
