import pytest
from support import parties_of

from fedseal.schemes.sanitizer.server_model import ServerModel


@pytest.fixture(scope="module")
def server():
    setup = parties_of({"scheme.name": "backdoor", "model.name": "mlp"}).setup
    return ServerModel(setup.model, setup.layout, setup.defence, seed=0)
