"""What a backend is asked for a reduction."""
