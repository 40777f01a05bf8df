import os
import shutil
from pathlib import Path

import pytest

from shardwise.train import fingerprint
from shardwise.train.pretrained import Pretrained


def test_a_file_is_read_once_and_any_edit_is_noticed(base, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_CLOCK_TICK_NS", 0)
    path = tmp_path / "model.safetensors"
    with path.open("wb") as file:
        file.truncate(200 << 20)
    first, times = fingerprint.fingerprint([path]), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint.xxhash, "xxh3_128", None)
        assert fingerprint.fingerprint([path]) == first
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"\1", 70_000)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fingerprint.fingerprint([path]) != first


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"])
def test_every_file_of_the_model_counts(base, tmp_path, name):
    folder = Path(shutil.copytree(base.model, tmp_path / "model"))
    model = Pretrained.find(str(folder))
    before = model.fingerprint()
    (folder / name).write_text((folder / name).read_text() + " ")
    assert model.fingerprint() != before == Pretrained.find(base.model).fingerprint()
