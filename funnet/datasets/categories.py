"""Which features are text, and the categories that they have."""

from collections.abc import Sequence

import numpy as np

from funnet.datasets.cells import Cells, Texts
from funnet.datasets.columns import is_text
from funnet.datasets.numerals import is_gap

_FEW, _MOST = 10, 1000


def text_features(cells: Cells, features: Sequence[int]) -> dict[int, Texts]:
    """The columns that have categories. A stray word among numbers does not make one."""
    found, unique = {}, []
    for at in features:
        if not (words := np.count_nonzero(cells.is_word[:, at])):
            continue
        column = cells.texts(at)
        counts = np.bincount(column.codes)[[not is_gap(text) for text in column.texts]]
        if len(counts) > min(_MOST, max(_FEW, counts.sum() / 2)) and words > counts.sum() / 10:
            unique.append(
                (at, f"{cells.column(at)} has {len(counts):,} different texts in {counts.sum():,} rows")
            )
        elif is_text(cells, at) or (len(counts) <= _FEW and words > 1):  # Such as 0, 1, 2 and 3+.
            found[at] = column
    if unique:
        flag = " ".join(
            cells.names[at] if cells.names[at].isidentifier() else str(at + 1) for at, _ in unique
        )
        raise ValueError(
            f"in {cells.path}, {', and '.join(fact for _, fact in unique)}; a text that is different in "
            f"nearly every row, or has over {_MOST:,} values, is no category; leave it out (--ignore {flag})"
        )
    return found


def categories_of(column: Texts) -> tuple[str, ...]:
    """A column's different texts, but for gaps."""
    return tuple(text for text in column.texts if not is_gap(text))


def coded(column: Texts, categories: Sequence[str]) -> np.ndarray:
    """Each row's index into `categories`. A gap is NaN, and any other text -1."""
    index = {text: at for at, text in enumerate(categories)}
    return np.array([np.nan if is_gap(text) else index.get(text, -1) for text in column.texts])[column.codes]
