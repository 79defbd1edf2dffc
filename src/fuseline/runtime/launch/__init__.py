"""Bind a plan to a device and its memory, and run it."""
