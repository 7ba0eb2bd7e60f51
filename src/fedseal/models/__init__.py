"""Built-in and user models, and their split into head and body."""
