"""Make kernels of the finished statements of a loop, so that a GPU runs its control flow too."""
