from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import AsJson, out, print_json
from fedseal.cli.verify import Timeout

Certificates = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Root certificates of timestamp authorities, as PEM."),
]


def stamp(
    registry: Annotated[
        Path, typer.Argument(help="A registry, or a folder of fingerprints that is to get one.")
    ],
    authority: Annotated[str, typer.Option(metavar="URL", help="An RFC 3161 timestamp service.")],
    certificates: Certificates = None,
    timeout: Timeout = 30,
    as_json: AsJson = False,
) -> None:
    """Have an authority date a registry, and store its timestamp in the registry's file."""
    from fedseal.disputes import stamping
    from fedseal.registry.entries import printable

    found = stamping.stamp(registry, authority, certificates or (), timeout)
    file = stamping.registry_file(registry)
    if as_json:
        said = {
            "digest": found.digest,
            "time": found.time.isoformat(),
            "authority": found.authority,
        }
        return print_json({"registry": str(file), **said, "checked": bool(certificates)})
    out.print(printable(f"“{found.signer}” dates the digest {found.digest} at {found}."))
    if not certificates:
        out.print("Its signature was not checked: --certificates does that.")
    return out.print(f"The timestamp is stored in {file}.")
