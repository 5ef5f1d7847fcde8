"""What the portable and Hopper backends have in common. Importing from here loads Triton."""
