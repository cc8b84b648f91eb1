"""Galleries: enrolling identities, searching among them, and setting the threshold of a search."""
