"""Experiments made of many runs: studies, and the paper's MNIST experiment."""
