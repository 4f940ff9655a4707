"""What a certificate keeps besides its numbers: the model, the loss, the rows and the seed."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._core import Foreign, as_key, is_floating, read_rows, replace, storable
from ..certificates import SAMPLE, Copies, copies_assumptions
from . import _monte_carlo
from ._coordinates import Coordinates
from ._examples import Examples, Labels, read_examples, unlabelled
from ._gaussian import Gaussian, around, coordinates_of
from ._layout import Slot, known
from ._losses import BoundedLoss
from ._models import BuiltIn, read_model
from ._priors import Priors

_PRIOR = "the supplied prior is independent of the data"
_FUNCTIONS = "your functions, and any arrays that they close over, are independent of the data"
_FIXED = "the model's fixed arrays, such as batch statistics, are independent of the data"


def _prior_assumption(candidates: int) -> str:
    many = f"the supplied prior is one of {candidates} that are independent of the data"
    return _PRIOR if candidates == 1 else many


def counted_assumptions(candidates: int) -> tuple[str, ...]:
    counted = "the counts and the KL are those of one posterior, chosen before the draws"
    return SAMPLE, _prior_assumption(candidates), counted


@storable("pacbayes.Evaluation")
@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """What it takes to draw the same losses again, and to go on training.

    Attributes:
        fixed: The positions, among the leaves of the parameters, of the floats that are not drawn.
        labels: The fields of `Labels`.
        redraw_variance: The variance, for each term, by which a repeat of the draws may differ.
        copies: What the user said of equal rows.
    """

    model: Any
    loss: Any
    fingerprint: str
    certified_rows: np.ndarray
    seed: np.ndarray
    priors: Priors | None = None
    indices: Any = None
    fixed: tuple[int, ...] = ()
    labels: tuple = ()
    redraw_variance: float = 0.0
    copies: Copies = None

    @staticmethod
    def of(
        model: Any, law: Coordinates, examples: Examples, certified: Any, seed: Any, copies: Copies
    ) -> "Evaluation":
        arrays = zip(known(law.layout).positions(Slot.FIXED), law.fixed, strict=True)
        fixed = tuple(position for position, array in arrays if is_floating(array))
        witness = (model, examples.loss, examples.fingerprint(), certified, seed)
        return Evaluation(*witness, fixed=fixed, labels=tuple(examples.labels), copies=copies)

    @property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.certified_rows)

    @property
    def name(self) -> str:
        return repr(self.model) if isinstance(self.model, BuiltIn) else "your model"

    def assumptions(self, any_fixed: bool, candidates: int) -> tuple[str, ...]:
        priors, classes = self.priors, Labels(*self.labels).classes
        listed = {
            SAMPLE: True,
            _prior_assumption(1 if priors else candidates): priors is None or priors.supplied,
            "the supplied covariance is independent of the data": priors and priors.vouched,
            _FUNCTIONS: self.loss is not None or not isinstance(self.model, BuiltIn),
            _FIXED: any_fixed,
            "the loss keeps to its stated range on unseen examples too": self.loss is not None,
            f"the classes were known before the data: {classes!r:.200}": classes,
        }
        first, *rest = (text for text, needed in listed.items() if needed)
        return (first, *copies_assumptions(self.copies), *rest)

    def _apply(self) -> Any:
        if isinstance(self.model, Foreign):
            raise ValueError("a file cannot hold your own model: load it with like=model")
        return self.model.apply

    def read(
        self, law: Coordinates, x: Any, y: Any, mesh: Any = None, check_copies: bool = False
    ) -> Examples:
        """The examples, which must be those certified: others would not respect the split."""
        if isinstance(self.loss, Foreign):
            raise ValueError("a file cannot hold a loss: load it with like=(model, loss)")
        copies = self.copies if check_copies else self.copies or "independent"
        labels = Labels(*self.labels)
        examples = read_examples(self._apply(), law, self.loss, x, y, mesh, copies, labels)
        if examples.fingerprint() != self.fingerprint:
            raise ValueError("x and y must be the data of this certificate, in the same order")
        return examples

    def mean_loss(self, law: Coordinates, x: Any, y: Any, seed: Any, **options: Any) -> float:
        """That on the certified rows, with the options of `_monte_carlo.excess_losses`."""
        with _monte_carlo.predictor_arithmetic():
            return _monte_carlo.mean_loss(law, self.read(law, x, y), self.rows, seed, **options)

    def predict(self, law: Coordinates, x: Any, seed: Any, progress: bool | None) -> Any:
        """The predictions with a draw for each row, or those of the mean if there is no seed."""
        classes, columns, _ = Labels(*self.labels)
        with _monte_carlo.predictor_arithmetic():
            examples = unlabelled(self._apply(), law, read_rows(x=x, columns={"x": columns}).x)
            result = "labels" if self.loss is None else "outputs"
            found = _monte_carlo.predict(result, law, examples, seed, progress)
        return np.array(classes)[found] if self.loss is None and classes else found


def restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
    """A certificate's fields, with the model and the loss of `like` and its parameters' layout."""
    evaluation = fields.get("_evaluation")
    if evaluation is None:
        return fields
    model, loss = evaluation.model, evaluation.loss
    if type(like) is tuple and len(like) == 2 and isinstance(like[1], BoundedLoss):
        like, loss = like
        if evaluation.loss is None or (loss.low, loss.high) != fields["loss_range"]:
            raise ValueError("the loss in like= is not the one that was certified")
    if like is not None:
        model = read_model(like)
    if isinstance(model, Foreign):
        return fields
    with _monte_carlo.predictor_arithmetic():
        # Only the structure is needed. The arrays are divided as they were when it was certified.
        first = around(model.init(as_key(evaluation.seed)), evaluation.fixed)
    shapes = [
        [*law.shapes, *(x.shape for x in jax.tree.leaves(law.fixed))]
        for law in (first, coordinates_of(fields["posterior"]))
    ]
    if shapes[0] != shapes[1]:
        raise ValueError("like does not have the parameters of the model that was certified")

    def laid_out(law: Gaussian) -> Gaussian:
        return replace(law, _layout=first.layout)

    priors = evaluation.priors
    if priors is not None:
        priors = dataclasses.replace(priors, centre=laid_out(priors.centre))
    return fields | {
        "posterior": laid_out(fields["posterior"]),
        "prior": laid_out(fields["prior"]),
        "_evaluation": dataclasses.replace(evaluation, model=model, loss=loss, priors=priors),
    }
