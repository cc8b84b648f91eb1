"""Calibration: fitting a model's confidence κ and its likelihood ratio to labelled faces."""
