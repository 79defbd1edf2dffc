"""What a log is made of, and the pure graph that it becomes."""
