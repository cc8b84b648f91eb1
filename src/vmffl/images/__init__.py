"""Reading images, finding them in folders and by name, and deriving their identities from their paths."""
