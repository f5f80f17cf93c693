"""Frameworks on the device. None is imported until it is asked for."""
