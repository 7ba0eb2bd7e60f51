"""Sanitizer: clients' backdoor watermarks, made harmless by the server."""
