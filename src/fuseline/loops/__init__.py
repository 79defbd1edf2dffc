"""Compile a program's hot loops, from their source, to native code for the CPU.

The original statements stay, and are the fallback. Native code does only what it is sure of. On anything else it
*leaves* before that statement's stores, and Python runs the rest of the iteration.
"""
