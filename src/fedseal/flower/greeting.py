"""Asking nodes who they are, and checking their proofs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedseal.flower.messages import HELLO, content, failure_of, greeting, values_in
from fedseal.registry.commitments import is_signed

GREETING_SECONDS = 60


@dataclass(frozen=True)
class Answer:
    """What a node said when it was greeted."""

    identity: str | None
    """The public key that it proved."""
    offered_proof: bool
    """False for a stock node, which has no handler for the greeting."""
    wish: object
    """The client's number for which it asked."""
    failure: str


def greet(grid: Grid, nodes: Sequence[int], timeout: float, **values: Any) -> dict[int, Answer]:
    """By node. One that stays silent is left out."""
    nonce = os.urandom(16)
    hellos = [Message(content(nonce=nonce, **values), node, HELLO) for node in nodes]
    replies = {r.metadata.src_node_id: r for r in grid.send_and_receive(hellos, timeout=timeout)}
    return {n: _answer_in(replies[n], greeting(nonce, n)) for n in nodes if n in replies}


def _answer_in(reply: Message, signed: bytes) -> Answer:
    values = values_in(reply)
    public, signature = values.get("public_key"), values.get("signature")
    if not (isinstance(public, bytes) and isinstance(signature, bytes)):
        return Answer(None, False, None, failure_of(reply))
    if not is_signed(public, signed, signature):
        return Answer(None, True, None, "Its signature is wrong.")
    return Answer(public.hex(), True, values.get("client"), "")
