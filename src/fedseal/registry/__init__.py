"""Keys, and the public record of who committed to which of them, and when."""
