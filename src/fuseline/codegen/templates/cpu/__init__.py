"""Templates for a few threads with vector registers."""
