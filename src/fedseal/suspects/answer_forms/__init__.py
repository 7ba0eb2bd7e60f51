"""What the numbers in a suspect's answers mean: classes for a key, and scores for tracing."""
