"""The best assignment by exhaustive search, to hold the real assignor to."""

from collections import Counter
from itertools import combinations_with_replacement, product


def score(assignment, before):
    """Unevenness, and then moves. Lower is better."""
    loads = Counter(assignment.values())
    moves = sum(assignment.get(key) != owner for key, owner in before.items())
    return sum(load**2 for load in loads.values()), moves


def best_score(partitions, subscriptions, before):
    """Try every way of counting out each topic's partitions to its readers."""
    held = Counter((topic, owner) for (topic, _), owner in before.items())
    ways = [
        [
            Counter((topic, member) for member in way)
            for way in combinations_with_replacement(readers, count)
        ]
        for topic, count in partitions.items()
        if (readers := [member for member, topics in subscriptions.items() if topic in topics])
    ]
    scores = []
    for choice in product(*ways):
        loads, kept = Counter(), 0
        for shares in choice:
            for (topic, member), share in shares.items():
                loads[member] += share
                kept += min(share, held[topic, member])
        scores.append((sum(load**2 for load in loads.values()), len(before) - kept))
    return min(scores)
