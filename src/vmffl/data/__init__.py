"""Labelled faces from folders, lists and RecordIO, and their way into training batches."""
