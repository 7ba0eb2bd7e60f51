"""`verify`: whether a suspect carries the mark of a key, and what that shows."""
