"""How convolutions, attention and recurrences are computed. The layers that hold their weights are a level up."""
