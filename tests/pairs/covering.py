"""A few combinations of values in which every pair of values meets."""

import random
from itertools import combinations, product

_CANDIDATES = 300


def pairs_in(combination):
    return set(map(frozenset, combinations(combination.items(), 2)))


def all_pairs(factors):
    values = ([(name, value) for value in values] for name, values in factors.items())
    return [frozenset(pair) for one, other in combinations(values, 2) for pair in product(one, other)]


def cover(factors, excluded, costs, seed):
    """Greedily: of some random combinations that have one missing pair, take that with most others for its cost."""
    generator, chosen = random.Random(seed), []
    missing = [pair for pair in all_pairs(factors) if pair not in excluded]

    def cost_of(combination):
        return 1 + sum(costs.get(name, 0) for name, value in combination.items() if value)

    while missing:
        wanted, left = dict(generator.choice(missing)), set(missing)
        draws = ({name: generator.choice(values) for name, values in factors.items()} for _ in range(_CANDIDATES))
        allowed = [each | wanted for each in draws if not any(map(set((each | wanted).items()).issuperset, excluded))]
        chosen.append(max(allowed, key=lambda each: len(pairs_in(each) & left) / cost_of(each)))
        missing = [pair for pair in missing if not pair <= chosen[-1].items()]
    return chosen
