"""Which heads each context-parallel rank attends with. It is plain data, so `plan` can read it too."""

import math


def hand_sizes(heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
    """How many query heads, and how many key-value heads, each rank gets."""
    each = -(-heads // ranks)
    return each, each // math.gcd(each, heads // kv_heads)


def deal_heads(heads: int, kv_heads: int, ranks: int) -> tuple[list[list[int]], list[list[int]]]:
    """Each rank's query heads, and its key-value heads, which equal runs of those queries share.

    A key-value head goes to every rank that has some of its queries. Where the ranks do not divide the heads, the last
    head fills up the hands, and what its copies give is dropped.
    """
    (each, keys), group = hand_sizes(heads, kv_heads, ranks), heads // kv_heads
    queries = [[min(rank * each + place, heads - 1) for place in range(each)] for rank in range(ranks)]
    return queries, [[head // group for head in hand[:: each // keys]] for hand in queries]
