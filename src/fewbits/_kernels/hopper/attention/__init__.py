"""Flash attention: a prefill, flash-decoding over pages, and MLA."""
