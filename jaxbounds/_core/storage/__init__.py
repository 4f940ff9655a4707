"""Results and certificates to and from one versioned .npz, with no pickle."""

from ._archive import read, write
from ._classes import digests, storable
from ._content import DamageError, Foreign
from ._schema import BETTING, RUN_PARTS
