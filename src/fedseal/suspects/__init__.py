"""A suspect in any of its forms: weights to read, a model to question, or both."""
