"""Record what the runtime has done, and present it to people."""
