"""Vector code written in Python, and compiling and running it."""
