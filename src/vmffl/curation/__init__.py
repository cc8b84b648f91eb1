"""Clustering unlabelled faces, and auditing the labels of a data set."""
