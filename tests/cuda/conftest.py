from tests.emulator.gpus import gpus  # noqa: F401
from tests.train.conftest import base, settings  # noqa: F401
