"""What the GPU attention kernels share."""
