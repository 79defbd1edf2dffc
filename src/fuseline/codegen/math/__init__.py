"""Math functions written in scalar primitives, for devices whose own are missing or slow."""
