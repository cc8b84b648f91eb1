"""Labelled faces from folders, lists and RecordIO files, and loading them as training batches."""
