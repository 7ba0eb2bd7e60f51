"""The two halves of each scheme, for people who keep their own training loop."""
