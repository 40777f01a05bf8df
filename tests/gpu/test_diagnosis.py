"""Naming the rank that is stuck, the one where a NaN arose, and the one with a flipped bit."""

from tests.cuda.test_corruption import (  # noqa: F401
    test_a_nan_is_traced,
    test_flips_are_found,
    test_no_edit_is_a_false_alarm,
)
from tests.cuda.test_diagnosis import test_a_rank_that_has_started_fewer_collectives_is_named  # noqa: F401
from tests.gpu.layouts import NEEDS_GPU

pytestmark = NEEDS_GPU
