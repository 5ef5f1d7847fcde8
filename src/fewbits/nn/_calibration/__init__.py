"""Calibration: rounding each weight so that its layer's results, on real inputs, move least."""
