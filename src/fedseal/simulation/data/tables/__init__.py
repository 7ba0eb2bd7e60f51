"""A simulation's data from CSV files."""
