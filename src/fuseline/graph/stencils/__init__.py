"""Merge the steps of a stencil into one kernel."""
