"""Taking tokens to their experts and back."""
