import pytest

from tests.quantization.support import save_base


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))
