"""What the compiler knows of a region: its integers, its values, its variables and the code so far."""
