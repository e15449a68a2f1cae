"""Whether a call may run, and whether the model is asked again. No I/O, so that any loop can use it."""
