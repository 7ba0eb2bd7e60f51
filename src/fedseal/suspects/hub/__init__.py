"""Models on the Hugging Face Hub: pinned to a commit, then read by ranges or downloaded."""
