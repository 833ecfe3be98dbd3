"""What only a layer can get wrong, and how a layer becomes a subject."""
