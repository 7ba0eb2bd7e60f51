"""A throwaway authority, and its certificate for a server on 127.0.0.1."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def write_certificates(folder):
    """Returns the paths of the authority's certificate, the server's, and the server's key."""
    authority_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def certificate(name, key, extension):
        names = [x509.Name.from_rfc4514_string(f"CN={each}") for each in ("authority", name)]
        now, day = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            *names, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        signed = builder.add_extension(extension, False).sign(authority_key, hashes.SHA256())
        return signed.public_bytes(PEM)

    loopback = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    files = {
        "ca.crt": certificate("authority", authority_key, x509.BasicConstraints(True, None)),
        "server.pem": certificate("superlink", server_key, loopback),
        "server.key": server_key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).touch(0o600)
        (folder / name).write_bytes(content)
    return [str(folder / name) for name in files]
