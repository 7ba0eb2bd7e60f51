"""The mathematics of marks, free of federation."""
