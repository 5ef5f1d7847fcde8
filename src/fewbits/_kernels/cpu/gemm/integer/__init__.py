"""GEMMs of int8 activations by 4-bit or 8-bit integer weights, whose blocks are summed exactly, in integers."""
