"""Each scheme as a client half and a server half."""
