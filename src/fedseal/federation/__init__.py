"""What a round exchanges, local training and averaging."""
