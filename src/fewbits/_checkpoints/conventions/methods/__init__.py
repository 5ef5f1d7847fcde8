"""A file for each `quant_method` that is read. Its `read` gives the `Convention` of a config."""
