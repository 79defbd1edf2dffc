"""Lower a Python function to the loop IR, by interpreting it on what is known of each value before a launch."""
