"""Results and certificates to and from one versioned .npz, with no pickle."""

from ._archive import read, write
from ._records import Foreign, storable

__all__ = ["Foreign", "read", "storable", "write"]
