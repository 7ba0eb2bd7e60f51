"""Every older stored format becomes that of today here, once, when it is opened."""
