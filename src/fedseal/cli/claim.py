from pathlib import Path
from typing import Annotated

import typer

from fedseal.cli.console import err, out
from fedseal.cli.trace import Examples, NoUploads, Queries, ServedModel
from fedseal.cli.verify import Base, Model, Reference, RegistryFile, SuspectArgument, Timeout
from fedseal.errors import FedsealError


def claim(
    suspect: SuspectArgument,
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="Where the claim goes.")],
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Your key.")] = None,
    keys: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your folder of fingerprints.")
    ] = None,
    registry: RegistryFile = None,
    recipient: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Accuse only this recipient.")
    ] = None,
    reference: Reference = None,
    model: Model = None,
    base: Base = None,
    examples: Examples = None,
    queries: Queries = None,
    served_model: ServedModel = None,
    no_uploads: NoUploads = False,
    timeout: Timeout = 30,
    reveal_secret: Annotated[
        bool,
        typer.Option(
            "--reveal-secret", help="Include the signing secret if a version 1 registry needs it."
        ),
    ] = False,
) -> None:
    """Write a claim that an arbiter can check. Exits like verify, and writes only if verified."""
    from fedseal.disputes.claiming import claim_leak, claim_mark, require_free
    from fedseal.disputes.subject import Subject
    from fedseal.errors import as_cannot_check
    from fedseal.fingerprints.queries.opening import QueryOptions
    from fedseal.registry.keys import load_key
    from fedseal.registry.registry import load_registry

    if bool(key) == bool(keys):
        raise FedsealError("Give either --key FILE, for a mark, or --keys DIR, for fingerprints.")
    if (key and recipient) or (keys and (reference or reveal_secret)):
        raise FedsealError(
            "--recipient goes with --keys, and --reference and --reveal-secret with --key."
        )
    require_free(file)
    with as_cannot_check():
        own = load_key(key) if key else None
        record = load_registry(registry) if registry else None
        options = QueryOptions(model, base, examples, queries, None, served_model, timeout)
        subject = Subject(suspect, options)
        if own:
            draft = claim_mark(subject, own, record, reference, reveal_secret)
        else:
            draft = claim_leak(subject, Path(keys or ""), record, recipient or (), no_uploads)
    out.print("\n".join([draft.outcome.headline, *draft.outcome.details, *draft.outcome.notes]))
    if draft.claim is None:
        err.print("No claim was written.")
        raise typer.Exit(1)
    draft.save(file)
    out.print(f"Claim: {file}\nGive it to the arbiter alone. It reveals:")
    out.print("\n".join(f"  {revealed}" for revealed in draft.claim.grounds.reveals()))
    if not (record and record.stamps):
        out.print("It holds no timestamp: an arbiter cannot date it without a published digest.")
