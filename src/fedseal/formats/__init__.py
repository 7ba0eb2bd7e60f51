"""Model files and folders as others publish them: reading them, and writing copies of them."""
