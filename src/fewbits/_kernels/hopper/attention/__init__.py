"""Flash attention for a prefill."""
