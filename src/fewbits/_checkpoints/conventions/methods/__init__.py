"""A file for each `quant_method`. Its `read` gives the `Convention` of a config, and its `Encoder` writes one."""
