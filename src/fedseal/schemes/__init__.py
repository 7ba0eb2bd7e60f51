"""A folder for each scheme: its settings, its two halves, and the classes that users name."""
