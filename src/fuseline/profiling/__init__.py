"""What the runtime has done, for people to look at."""
