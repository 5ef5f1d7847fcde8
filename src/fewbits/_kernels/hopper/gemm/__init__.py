"""Three GEMMs: `wgmma_ss` for W8A8 and 16 bits, `wgmma_rs` for W4A16 and W8A16, and `gemv` for FP4 up to 16 rows."""
