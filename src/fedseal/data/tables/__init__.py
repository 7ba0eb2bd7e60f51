"""Tables: reading CSV files, and turning their columns into a model's inputs."""
