"""The engines that start workers and carry their messages: on this machine, or on a Ray cluster."""
