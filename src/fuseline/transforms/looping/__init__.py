"""Gradients of long loops. One iteration is recorded, and its work and its backward pass each run as a loop."""
