"""The schemes with which the papers compare theirs."""
