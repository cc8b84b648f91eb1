"""Fitting the confidence κ of a model to labelled faces."""
