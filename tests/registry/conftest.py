from notary import authorities, authority  # noqa: F401
