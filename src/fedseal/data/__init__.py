"""A party's examples as every scheme takes them, image files, and the embedded sample."""
