"""The plain-PyTorch reference as a backend."""
