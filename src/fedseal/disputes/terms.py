"""The terms of a finding, explained for a reader who is no engineer."""

import re

from fedseal.disputes.finding import Finding

_ALWAYS = {
    "Chance, p": (
        "A secret fixes a pattern at random, and a model made without the secret can match it "
        "only by luck. p is the chance of that luck, multiplied by the number of tests that were "
        "tried. It was calculated afresh from the suspect, and not taken from a claim. It is not "
        "the chance that a party is honest. 10⁻⁶ means 1 in a million, 10⁻⁷ is ten times "
        "smaller, and so on."
    ),
    "Verified, conclusive": (
        "A claim is verified if p is at most 1 in a million. That alone is an indication, since a "
        "claimant could try a million secrets until one fits. It is conclusive if p is at most 1 "
        "in a trillion trillion (10⁻²⁴), which no such search can reach, and the result needs "
        "nothing else that the claimant was free to shape."
    ),
    "SHA-256, hash": (
        "A number calculated from a file, or from the weights that make up a model. If they change "
        "at all, so does the hash."
    ),
    "Public key": "A number that identifies whoever signed a file, and lets anybody check that.",
}
# Each term is explained if the finding has a word that matches its pattern.
_IF_USED = {
    "Keeper": (
        "keeper",
        "The party that issued the copies of a model and keeps their secrets. A claim rests on its "
        "word if nothing else ties a copy to the recipient.",
    ),
    "Fingerprint": (
        "fingerprint",
        "A faint, secret pattern in the numbers that make up one recipient's copy. Each "
        "recipient's is different. The unmarked model is the original, which has none.",
    ),
    "Score": (
        "score",
        "How strongly the suspect matches a fingerprint, in standard deviations of a match by "
        "luck. A model made without that copy scores near 0, and above 5 less than once in "
        "a million tests.",
    ),
    "Request, parcel": (
        "request",
        "A recipient signs a request, which fixes a secret number without revealing it. The keeper "
        "answers with a parcel that holds two versions of each part of the model. The number "
        "decides which version opens, so the keeper never sees the copy, and cannot make it. "
        "A request's hash covers what was signed, and so differs from the SHA-256 of its file.",
    ),
    "Disclosure": (
        "disclos(e|ure)",
        "The accused's proof of how many of the bits that a claim read are those of its secret "
        "number. It cannot be falsified, and does not reveal the number.",
    ),
    "Mark, key": (
        "mark|challenge",
        "A mark is a secret pattern that a party put into a model. Its key says what the pattern "
        "is, and where to read it.",
    ),
    "Bit": ("bits", "One yes-or-no part of a secret. By luck, about half of them match."),
    "Challenge": (
        "challenge",
        "A set of secret images, each with the label that a marked model was taught to give it.",
    ),
    "Federation": (
        "federation|client",
        "Parties that trained one model together. Its clients are numbered from 0, and its server "
        "joins their work. Its scheme is the method by which it marked the model.",
    ),
    "Slice": ("slices?", "A client's own piece of the mark in the body, a model's shared part."),
    "Registry": (
        "registry",
        "A signed list of the hashes of keys, which is also called committing to them. The list's "
        "own hash is its digest.",
    ),
    "Timestamp": (
        "timestamp",
        "An outside authority's signed statement that a hash existed at a given time.",
    ),
}


def terms_in(finding: Finding) -> dict[str, str]:
    text = str(finding)
    if any(ruling.claim.registry for ruling in finding.rulings):
        text += " registry"  # the page lists its hashes
    used = {
        term: meaning
        for term, (pattern, meaning) in _IF_USED.items()
        if re.search(rf"\b({pattern})\b", text, re.IGNORECASE)
    }
    return used | _ALWAYS
