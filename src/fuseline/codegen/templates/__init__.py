"""Build the loop IR for a kernel's spec. `choice` is the entry point."""
