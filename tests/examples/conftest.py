import pytest
import transformers

from tests.examples.support import ROOT
from tests.train.support import save_tiny_model


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder)
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="<end>").save_pretrained(folder)
    return folder


@pytest.fixture
def clone(tmp_path):
    """A working folder where the examples are at the paths that the docs give, and `runs/` is not the checkout's."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path
