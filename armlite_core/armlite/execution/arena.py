"""Laying out buffers in one arena, so that those that are never alive together share bytes."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)

_STEPS_PER_BUCKET = 16
_LOOKS, _LOOKS_PER_BLOCK = 1_000_000, 300
"""How many placed blocks the search for gaps may look at. It is quadratic in those that are alive together."""


class Block(NamedTuple):
    """A buffer that is alive from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def plan_arena(blocks: Mapping[Key, Block], alignment: int = 64) -> tuple[dict[Key, int], int]:
    """The offset of each block, and the size of the arena. The largest blocks choose first, each the lowest gap."""
    offsets: dict[Key, int] = {}
    # Placed blocks are filed by time, so that a long graph costs no more per block than a short one.
    buckets: defaultdict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
    total, looks = 0, _LOOKS + _LOOKS_PER_BLOCK * len(blocks)
    for key, (size, first, last) in sorted(blocks.items(), key=lambda item: -item[1].size):
        size = -(-size // alignment) * alignment
        during = [buckets[index] for index in range(first // _STEPS_PER_BUCKET, last // _STEPS_PER_BUCKET + 1)]
        if (looks := looks - len(during) - sum(map(len, during))) < 0:
            break
        taken = {
            (start, end) for bucket in during for start, end, born, dies in bucket if born <= last and first <= dies
        }
        offset = 0
        for start, end in sorted(taken):
            if start >= offset + size:
                break
            offset = max(offset, end)
        for bucket in during:
            bucket.append((offset, offset + size, first, last))
        offsets[key], total = offset, max(total, offset + size)
    # The smallest blocks, which that leaves in a very wide graph, go on top and share only with their own size.
    slots: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for key in sorted((key for key in blocks if key not in offsets), key=lambda key: blocks[key].first):
        size, first, last = blocks[key]
        size = -(-size // alignment) * alignment
        if slots[size] and slots[size][0][0] < first:
            _, offsets[key] = heapq.heappop(slots[size])
        else:
            offsets[key], total = total, total + size
        heapq.heappush(slots[size], (last, offsets[key]))
    return offsets, total
