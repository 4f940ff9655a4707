"""Telling features that were standardized on the very rows that are to be certified."""

import numpy as np

# Among fewer rows a mean and a variance may be met by design or by chance.
_LEAST_ROWS = 30
# So many columns of each table are looked at.
_COLUMNS = 64
# Independent rows miss the true mean and variance by about 1 / sqrt(n). This is a share of that.
_CLOSE = 1e-3


def check_unscaled(features: list) -> None:
    """Raise if columns have a mean of exactly 0 and a variance of exactly 1."""
    for table in map(np.asarray, features):
        table = table.reshape(n := len(table), -1)
        if table.dtype == object:
            table = table[:, [all(isinstance(x, float) for x in column) for column in table.T]]
        if table.dtype.kind not in "fO" or n < _LEAST_ROWS or not table.size:
            continue
        columns = table[:, :: -(-table.shape[1] // _COLUMNS)].astype(np.float64)
        close = _CLOSE / n**0.5
        with np.errstate(all="ignore"):
            centred = columns[:, np.abs(columns.mean(0)) < close]
        squares = np.square(centred).sum(0)
        unit = np.minimum(np.abs(squares / n - 1), np.abs(squares / (n - 1) - 1)) < close
        # Equally many signs of each kind have those moments too.
        if (unit & (np.abs(centred) != 1).any(0)).any():
            raise ValueError(
                f"the features have a mean of exactly 0 and a variance of exactly 1 on these {n} "
                "rows, so their scaler has seen the rows, which are then not independent. Scale "
                "by constants that you fix, or by the statistics of rows that you do not certify. "
                "For certify_compression, put the scaler inside the pipeline"
            )
