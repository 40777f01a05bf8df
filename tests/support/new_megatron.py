"""Imported by a fork server in place of the venv's megatron-core: the version in `NEW_MEGATRON`."""

import importlib
import sys
import typing
import warnings

import typing_extensions

from tests.support.megatron import NEW_MEGATRON

# It asks for Python 3.12. These are the two things of 3.12 that the parts under test use.
if sys.version_info < (3, 12):
    typing.override = typing_extensions.override
    _warn = warnings.warn

    def warn(message, category=None, stacklevel=1, source=None, *, skip_file_prefixes=()):
        _warn(message, category, stacklevel + 1, source)

    warnings.warn = warn

sys.path.insert(0, str(NEW_MEGATRON))
assert importlib.import_module("megatron.core.models.gpt").__file__.startswith(str(NEW_MEGATRON))
