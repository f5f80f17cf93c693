"""Runs a step: finds its program, launches it, and deals with what goes wrong."""
