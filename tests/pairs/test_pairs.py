"""Every pair of features trains, saves, resumes in another layout and matches one process, or is refused by name.

`make test` runs a few of the combinations, and `make test-slow` the rest. PAIRS_SEED draws others.
"""

import os

import pytest

from tests.emulator.gpus import gpus  # noqa: F401
from tests.pairs.case import CANNOT_BE_WRITTEN, FACTORS, REFUSED, STEPS, Case, save_bases, train_plainly
from tests.pairs.covering import all_pairs, cover, pairs_in
from tests.pairs.scripts import DOOMED_RANK, Stage

EXCLUDED = {frozenset(pair.items()) for pair in (*REFUSED, *CANNOT_BE_WRITTEN)}
COSTS = {"compile": 3, "elastic": 0.5}
CASES = [Case(**each) for each in cover(FACTORS, EXCLUDED, COSTS, seed=int(os.environ.get("PAIRS_SEED", 0)))]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return save_bases(tmp_path_factory.mktemp("bases"))


def tolerance_of(case, base, oracle):
    """In bf16 it is three times the error of one process. Muon works in bf16, and 8-bit moments round."""
    least = {"muon": 0.05, "8bit": 0.01}.get(case.optimizer, 1e-3)
    if case.precision == "fp32":
        return least
    return max(least, 3 * oracle.error(train_plainly(case, base, in_bf16=True).last)[0])


def check(case, pool, bases, request):
    base = case.base(bases)
    oracle, place, variables = train_plainly(case, base), str(request.getfixturevalue("tmp_path") / "saved"), {}
    if case.store == "bucket":
        place, variables = (bucket := request.getfixturevalue("bucket")).url("saved"), bucket.variables
    first = Stage(case, base, range(STEPS // 2), place, oracle.max_norm, variables)
    pool.run(4, first.run, dying=[DOOMED_RANK] * bool(case.elastic), deadline=240)
    assert case.store != "bucket" or bucket.objects("saved")
    size, moved = case.elsewhere()
    second = Stage(moved, base, range(STEPS // 2, STEPS), place, oracle.max_norm, variables)
    error, name = oracle.error(pool.run(size, second.run, deadline=240)[0])
    tolerance = tolerance_of(case, base, oracle)
    assert error < tolerance, name


def quick(*chosen):
    return [
        pytest.param(case, id=str(case), marks=[pytest.mark.slow] * (at not in chosen)) for at, case in enumerate(CASES)
    ]


@pytest.mark.parametrize("case", quick(0, 1, 2, 3))
def test_on_cpu_ranks(ranks, bases, request, case):
    check(case, ranks, bases, request)


@pytest.mark.parametrize("case", quick(2))
def test_on_emulated_gpus(gpus, bases, request, case):  # noqa: F811
    check(case, gpus, bases, request)


def test_every_pair_is_covered_or_excluded():
    covered = set().union(*(pairs_in(vars(case)) for case in CASES))
    assert covered == set(all_pairs(FACTORS)) - EXCLUDED


@pytest.mark.parametrize("optimizer", FACTORS["optimizer"])
def test_the_loosest_tolerance_shows_lost_optimizer_state(bases, optimizer):
    case = Case(precision="bf16", optimizer=optimizer, lora="lora")
    oracle = train_plainly(case, base := case.base(bases))
    forgetful = train_plainly(case, base, forgets_at=STEPS // 2)
    assert oracle.error(forgetful.last)[0] > 2 * tolerance_of(case, base, oracle)
