"""What a head's salient mappings show, as a few named shares between 0 and 1."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

FEATURES = ("copy", "same_stem", "same_targets")


def head_features(sources: Sequence[str], targets: Sequence[Sequence[str]]) -> list[float]:
    rows = [
        (source.strip().casefold(), {target.strip().casefold() for target in row})
        for source, row in zip(sources, targets, strict=True)
    ]
    counts = Counter(target for _, row in rows for target in row)
    return [
        float(np.mean([source in row for source, row in rows])),
        float(np.mean([any(s[:4] == t[:4] and s != t for t in row) for s, row in rows])),
        max(counts.values()) / len(rows),
    ]
