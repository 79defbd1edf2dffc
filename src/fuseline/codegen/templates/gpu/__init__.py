"""Templates for devices with many threads in groups."""
