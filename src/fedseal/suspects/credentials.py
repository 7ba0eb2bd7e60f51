"""Where a token or a password may be sent: over HTTPS, or to this machine without a proxy."""

from ipaddress import ip_address

from fedseal.errors import CannotCheck


def is_loopback(host: str) -> bool:
    """Whether the host is this machine. Its text decides, so no name is ever looked up."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_private_route(scheme: str, host: str, credential: str) -> None:
    """Refuses to send the named credential where others on the network could read it."""
    if scheme != "https" and not is_loopback(host):
        raise CannotCheck(
            f"Plain HTTP would carry {credential} to {host} unencrypted, so nothing was sent. Use "
            "https://, or a tunnel to 127.0.0.1. If the server needs no credentials, remove them."
        )
