"""One rank calls `state_dict`, saves or evaluates while the other goes on."""

from tests.cuda.test_alone import test_a_lone_evaluation_has_no_race, test_a_lone_save_has_no_race  # noqa: F401
from tests.gpu.layouts import NEEDS_GPU

pytestmark = NEEDS_GPU
