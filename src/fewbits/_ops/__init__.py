"""The public operations: check the arguments, allocate, choose a plan and run it."""
