"""How other projects name and store quantized weights."""
