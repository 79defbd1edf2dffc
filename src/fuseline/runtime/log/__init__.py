"""Record operations, run them, and raise the errors that they find."""
