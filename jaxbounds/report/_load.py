"""Opening what was saved."""

import os
from typing import Any

from .._core import storage


def load(path: str | os.PathLike, *, like: Any = None) -> Any:
    """Whatever ``save(path)`` wrote, such as a result or a certificate. No code in it is run.

    A file that is cut short, damaged, foreign or of a newer format raises ValueError saying which.

    Args:
        path: the file.
        like: what a file cannot hold: your own bound or prior family, a problem that has your
            functions, or the model of a certificate. For a comparison, give the problem, your
            bounds as you gave them to :func:`compare`, or a tuple of both.

    >>> import tempfile
    >>> result = jb.tighten(jb.MutualInformation(), jb.examples.finite("mode-erm"))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result.save(f"{folder}/result.npz")
    ...     jb.load(f"{folder}/result.npz").verify() == result.value
    True
    """
    return storage.read(path, like)
