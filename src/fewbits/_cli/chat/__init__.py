"""`fewbits chat`."""
