"""From a Python function to the loop IR. It runs the function on what is known of each value before a launch."""
