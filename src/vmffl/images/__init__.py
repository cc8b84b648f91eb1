"""Reading images, finding them in folders and by name, and telling their identities from their paths."""
