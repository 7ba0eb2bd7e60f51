"""Real labelled text that comes with the environment: sentences from packages' docstrings.

The label of a sentence is the package that it is from. The packages are read, not imported.
"""

import importlib.util
import random
import re
from functools import cache
from pathlib import Path

PACKAGES = ("torch", "numpy", "matplotlib", "sklearn")
DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
SENTENCE = re.compile(r"(?:^|(?<=\. ))[A-Z][a-z]*,?(?: [A-Za-z][a-z'-]*,?){6,24}\.(?= |$)")


@cache
def sentences_of(package, count):
    """Up to `count` different sentences of plain words, at most ten from each file."""
    files = sorted(Path(importlib.util.find_spec(package).origin).parent.rglob("*.py"))
    random.Random(0).shuffle(files)
    found = {}
    for file in files:
        docstrings = DOCSTRING.findall(file.read_text(encoding="utf-8", errors="replace"))
        paragraphs = (" ".join(part.split()) for text in docstrings for part in text.split("\n\n"))
        found |= dict.fromkeys([s for text in paragraphs for s in SENTENCE.findall(text)][:10])
        if len(found) >= count:
            break
    return list(found)[:count]


def labelled_sentences(each=200, packages=PACKAGES, seed=0):
    """Shuffled (sentence, class number) pairs, up to `each` for every package."""
    rows = [(s, label) for label, name in enumerate(packages) for s in sentences_of(name, each)]
    random.Random(seed).shuffle(rows)
    return rows
