"""What a suspect was asked and what it answered, saved as it comes."""
