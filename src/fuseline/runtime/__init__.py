"""Runs what the NumPy layer records. One lock, `log.lock`, guards the log, the caches and the devices."""
