from tests.emulator.gpus import gpus  # noqa: F401
