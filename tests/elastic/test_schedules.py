"""Seeded random kills, freezes and joins. None may give a wrong result or hang.

In every other schedule whole hosts go, the store's among them. SCHEDULES=1000 runs more than the usual 100.
"""

import os
import random
import signal
from dataclasses import replace

import pytest

from tests.elastic.jobs import Fault, Job, assert_undisturbed
from tests.elastic.test_shrink import BETWEEN_STEPS, IN_A_RECOVERY, IN_A_STEP
from tests.elastic.training import Recipe

STEPS = 9


def draw(seed, folder):
    """The first rank that is spared lives to the end, so some rank always has the state or can load it."""
    choose = random.Random(seed)
    size = choose.randint(2, 4)
    joins = sorted(choose.sample(range(STEPS - 2), choose.randint(0, 2)))
    victims = choose.sample(range(size), choose.randint(1, size - 1))
    victims += [who for who in range(size, size + len(joins)) if choose.random() < 0.4]
    faults = []
    for place, who in enumerate(victims):
        moments = [*IN_A_STEP, *BETWEEN_STEPS, "after_step", *["any wait"] * 9]
        moment = choose.choice(moments + ([*IN_A_RECOVERY, "save", "copying"] if place else []))
        freezes = choose.random() < 0.1 and not place
        nth = choose.randint(1, 45) if moment == "any wait" else 1
        faults.append(
            Fault(who, choose.randint(2, STEPS - 3), moment, signal.SIGSTOP if freezes else signal.SIGKILL, nth)
        )
    recipe = Recipe(
        steps=STEPS,
        optimizer=choose.choice(["Adam", "SGD", "AdamW", "offloaded AdamW"]),
        shard={"strategy": choose.choice(["full", "full", "grads", "optimizer", "none"]), "offload": seed % 5 == 0},
        elastic={"checkpoint_dir": folder / "saves", "save_every": 2, "copies": choose.choice([2, 2, 3]), "timeout": 4},
        edits={step: choose.choice(["writeback", "in place", "hyperparameters", "forget"]) for step in (3, 5)},
        awaits_saves=(2,),
        skips=(choose.randrange(1, STEPS),),
        evaluates=choose.random() < 0.3,
    )
    return size, recipe, faults, joins


def on_hosts(seed, size, faults, joins):
    """A host for each process, and the faults again. Rank 0 is a victim, and most take their hosts along."""
    choose = random.Random(-seed)
    if all(fault.who for fault in faults):
        faults = [replace(faults[0], who=0), *faults[1:]]
    victims = [fault.who for fault in faults if fault.who < size]
    safe = size  # The host of the joiners, which must be there to start.
    hosts = [who if who in victims or choose.random() < 0.5 else safe for who in range(size)]
    spared = [who for who in range(size) if who not in victims]
    hosts[spared[0]] = safe
    if len(spared) > 1 and choose.random() < 0.5:
        hosts[spared[-1]] = victims[0]
    faults = [replace(fault, with_host=fault.who < size and choose.random() < 0.8) for fault in faults]
    return hosts + [safe] * len(joins), faults


SEEDS = range(int(os.environ.get("SCHEDULES", 100)))


@pytest.mark.parametrize("seed", [seed if seed < 4 else pytest.param(seed, marks=pytest.mark.slow) for seed in SEEDS])
def test_random_schedule(tmp_path, seed):
    size, recipe, faults, joins = draw(seed, tmp_path)
    hosts, faults = on_hosts(seed, size, faults, joins) if seed % 2 else (None, faults)
    with Job(tmp_path, size, recipe, faults, joins, hosts=hosts, standbys=bool(hosts)) as job:
        outcomes = job.finish()
        assert job.has_fired(0)
        assert "drifted" not in job.log
        struck = {who for number, fault in enumerate(faults) if job.has_fired(number) for who in job.struck_by(fault)}
    survivors = set(range(size + len(joins))) - struck
    if hosts:  # A joiner that asks while the store moves may be too late for so short a job.
        survivors -= set(range(size, size + len(joins))) - outcomes.keys()
    assert_undisturbed(outcomes, recipe, tmp_path, survivors=sorted(survivors))
