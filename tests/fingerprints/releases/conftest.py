import pytest
from release_support import Vendor


@pytest.fixture
def vendor(tmp_path):
    return Vendor(tmp_path)
