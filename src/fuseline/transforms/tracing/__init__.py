"""What `jit` keeps of a call: what it could see, the work that it recorded, and what it left behind."""
