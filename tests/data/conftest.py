import pytest
from transformers import AutoTokenizer

from tests.data.support import byte_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(folder))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder)
    return folder / "shardwise"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in the working folder, and returns its relative name."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="session")
def smollm():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2():
    return AutoTokenizer.from_pretrained("distilbert/distilgpt2")
