"""Labelled faces from folders, lists and RecordIO files, and their path into training batches."""
