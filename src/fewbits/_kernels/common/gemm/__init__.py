"""What the GPU GEMMs share."""
