"""The tape, the derivative rules and the backward pass behind `grad`."""
