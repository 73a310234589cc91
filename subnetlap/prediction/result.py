"""The result of `Laplace.predict`."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..decisions.guarantees import CONFIDENCE, Guarantees, check_share
from ..errors import SubnetlapError
from ..likelihoods.labels import IGNORED
from ..support.devices import check_device

FOLLOWED = "_followed"  # the field (batch, positions) that tells the metrics to shift, and where
REAL = "_real"  # the field, shaped like a calibrated novelty, that is false at padding


class TargetForm(NamedTuple):
    """How the fit took its targets, so that the metrics take them in the same way."""

    ignore_index: int = IGNORED
    columns: tuple[str, ...] | None = None  # of a frame


_USUAL_TARGETS = TargetForm()


class _UnavailableError(SubnetlapError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` can ask for `novelty_p_value`."""


class _Field:
    """A tensor that only some predictions have, with the reason for the others."""

    def __init__(self, absent: str) -> None:
        self.absent = absent

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, prediction: "Prediction", owner: type) -> Tensor:
        if prediction is None:
            return self
        if self.name not in prediction._fields:
            reason = prediction._absent.get(self.name, self.absent)
            raise AttributeError(f"This prediction has no {self.name}: {reason}.")
        return prediction._fields[self.name]

    def __set__(self, prediction: "Prediction", value: Tensor) -> None:
        raise AttributeError("A prediction cannot be changed.")


_BUILT_IN = "a user's own likelihood gives only mean, variance and covariance"
_GAUSSIAN = "it belongs to the Gaussian likelihoods"
_FOR_REAL_TARGETS = "for real targets, use interval(level, conformal=True)"


class Prediction:
    """Tensors on the model's device, with the examples on axis 0.

    `len` counts the examples, and an index picks some of them. Their decisions are unchanged, but
    the guarantees speak of all examples, and not of a part that was picked by its values.

    Attributes:
        mean: the network's output f; with `link="network"`, its mean over the sampled weights.
        variance: of f, from the weights alone; shaped like f.
        covariance: (batch, C, C) for flat outputs; (batch, *positions, C, C) with a class axis.
            By default it is dropped beyond 256 MiB, if an example has over 1,024 numbers of it.
        joint_covariance: (*f.shape, *f.shape), between all outputs of all examples.
        probs: class probabilities, shaped like f.
        classes: with `top_k`, the classes that the other tensors speak of, most likely first.
            For the entropy and mutual information, all the others count as one more class.
        entropy: of the predicted target, in nats, at each position.
        mutual_information: the part of that entropy which is due to the weights.
        target_mean: the centre for a real target; f itself, unless f also holds log-variances.
        noise_variance, epistemic_variance, total_variance: of a real target, and their sum.
        novelty: higher for an input less like the training data; (batch,) for flat outputs, or
            else one for each position. After `calibrate`, it counts standard deviations.
    """

    _absent: Mapping[str, str] = {}  # for a pickle of an earlier release

    mean = _Field("")
    variance = _Field("")
    covariance = _Field(
        "it is kept by default only while it is small, and only for flat outputs or along a class "
        "axis. Pass covariance=True to keep it, or joint=True for the covariance across positions"
    )
    joint_covariance = _Field("pass joint=True to predict")
    probs = _Field('it belongs to "classification" and "bernoulli"')
    classes = _Field("pass top_k to predict")
    entropy = _Field(_BUILT_IN)
    mutual_information = _Field(_BUILT_IN)
    noise_variance = _Field(_GAUSSIAN)
    epistemic_variance = _Field(_GAUSSIAN)
    total_variance = _Field(_GAUSSIAN)
    target_mean = _Field(_GAUSSIAN)
    novelty = _Field('the links "sampled" and "network" do not give it')

    def __init__(
        self,
        fields: Mapping[str, Tensor],
        _guarantees: Guarantees | None = None,
        _as_calibrated: bool = True,  # False if another link made the fields than in calibration
        _absent: Mapping[str, str] | None = None,  # why it lacks fields that were asked for
        _target_form: TargetForm = _USUAL_TARGETS,
    ) -> None:
        self._fields = dict(fields)
        self._guarantees = _guarantees
        self._as_calibrated = _as_calibrated
        self._target_form = _target_form
        self._absent = _absent or {}

    @property
    def novelty_p_value(self) -> Tensor:
        """The share of held-back calibration examples, and this one, that are at least as novel.

        On data like the calibration data, it is at most α with a chance of at most α.
        """
        rule = self._backing("novelty_p_value").p_value_rule()
        return rule.forward(self._fields)["novelty_p_value"]

    def interval(
        self, level: float = 0.95, *, noise: bool = True, conformal: bool = False
    ) -> tuple[Tensor, Tensor]:
        """(lower, upper) of the central Gaussian interval for a real target, or for its mean.

        With `conformal`, after `calibrate`, it is scaled to hold the target with a chance of at
        least `level` whatever the noise's shape, on data like the calibration data.

        >>> x, y = torch.randn(20, 1), torch.randn(20, 1)
        >>> prediction = sl.fit(nn.Linear(1, 1), [(x, y)], "regression", 2).predict(x)
        >>> lower, upper = prediction.interval(0.9)
        >>> bool((lower < prediction.mean).all() and (prediction.mean < upper).all())
        True
        """
        level = check_share("level", level)
        if conformal:
            if not noise:
                raise SubnetlapError(
                    "Only noisy targets are ever seen, so no interval for their mean can be "
                    "guaranteed; leave out noise=False or conformal=True."
                )
            self._require("total_variance", "interval", "for classes, use prediction_set")
            rule = self._backing("interval(conformal=True)").interval_rule(level)
            ends = rule.forward(self._fields)
            return ends["low"], ends["high"]
        variance = self.total_variance if noise else self.epistemic_variance
        reach = NormalDist().inv_cdf((1 + level) / 2) * variance.sqrt()
        return self.target_mean - reach, self.target_mean + reach

    def prediction_set(
        self, level: float, by_class: bool = False, allow_empty: bool = True
    ) -> Tensor:
        """A mask shaped like `probs` that holds the true class with a chance of at least `level`.

        It needs `calibrate`, and data like the calibration data. With `"bernoulli"`, it holds that
        share of the labels that are true.

        Args:
            level: between 0 and 1.
            by_class: keep the promise for each true class, and not only on average over them. A
                class with too few calibration examples is named in a warning, and is in every set.
            allow_empty: False adds the likeliest class to every set.

        >>> model, x, y = nn.Linear(4, 3), torch.randn(300, 4), torch.randint(3, (300,))
        >>> laplace = sl.fit(model, [(x[:100], y[:100])], "classification")
        >>> prediction = laplace.calibrate([(x[100:], y[100:])]).predict(torch.randn(5, 4))
        >>> prediction.prediction_set(0.9).shape
        torch.Size([5, 3])
        """
        level = check_share("level", level)
        self._require("probs", "prediction_set", _FOR_REAL_TARGETS)
        rule = self._backing("prediction_set").set_rule(level, by_class, allow_empty)
        return rule.forward(self._fields)["prediction_set"]

    def accepted(self, risk: float, confidence: float = CONFIDENCE) -> Tensor:
        """For each example, or each of several positions, whether to trust the likeliest class.

        The error rate among the accepted is at most `risk`, for a share `confidence` of all the
        calibration sets that might have been drawn. It needs `calibrate`, and data like the
        calibration data. Inputs far more novel than any of that are not accepted. Where no such
        rate can be shown, nothing is, and a warning says how many labels would do.

        >>> model, x = nn.Linear(4, 3), torch.randn(300, 4)
        >>> y = model(x).argmax(dim=1)
        >>> laplace = sl.fit(model, [(x[:100], y[:100])], "classification")
        >>> prediction = laplace.calibrate([(x[100:], y[100:])]).predict(torch.randn(5, 4))
        >>> prediction.accepted(0.1).shape
        torch.Size([5])
        """
        risk = check_share("risk", risk)
        confidence = check_share("confidence", confidence)
        self._require("probs", "accepted", _FOR_REAL_TARGETS)
        rule = self._backing("accepted").accept_rule(risk, confidence)
        return rule.forward(self._fields)["accepted"]

    def to(self, device: torch.device | str | int) -> "Prediction":
        """The same prediction with its tensors on `device`. Its guarantees go with it.

        >>> x, y = torch.randn(20, 1), torch.randn(20, 1)
        >>> sl.fit(nn.Linear(1, 1), [(x, y)], "regression", 2).predict(x).to("cpu").mean.device
        device(type='cpu')
        """
        device = check_device(device)
        moved = copy(self)
        moved._fields = {name: value.to(device) for name, value in self._fields.items()}
        return moved

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray | Tensor) -> "Prediction":
        """The prediction of some examples, by a number, a slice, several numbers or a mask.

        The examples' axis stays, so one number gives a prediction of length 1.

        >>> x, y = torch.randn(20, 4), torch.randint(3, (20,))
        >>> prediction = sl.fit(nn.Linear(4, 3), (x, y), "classification").predict(x)
        >>> least_sure = prediction[prediction.entropy.topk(5).indices]
        >>> len(least_sure), least_sure[0].probs.shape
        (5, torch.Size([1, 3]))
        """
        rows = _rows_at(index, len(self)).to(self.mean.device)
        picked = copy(self)
        picked._fields = {name: values[rows] for name, values in self._fields.items()}
        if "joint_covariance" in self._fields:  # the one field with two axes of examples
            joint = picked._fields["joint_covariance"]
            picked._fields["joint_covariance"] = joint.index_select(self.mean.ndim, rows)
        return picked

    def __iter__(self) -> Iterator["Prediction"]:
        return (self[row : row + 1] for row in range(len(self)))

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        """NumPy takes it for one object, and not for a sequence that is nested without end."""
        holder = np.empty((), dtype=object)
        holder[()] = self
        return holder

    def _require(self, field: str, decision: str, cure: str) -> None:
        if field not in self._fields:
            cure = cure if "entropy" in self._fields else _BUILT_IN
            raise SubnetlapError(f"{decision} needs {field}, which this prediction lacks: {cure}.")

    def _backing(self, decision: str) -> Guarantees:
        if self._guarantees is None:
            raise _UnavailableError(
                f"{decision} needs calibration examples: call laplace = "
                "laplace.calibrate(validation), and predict again."
            )
        if not self._as_calibrated:
            raise _UnavailableError(
                f"{decision} is guaranteed only for the prediction that calibrate scored; "
                "predict again without link=."
            )
        return self._guarantees

    def __repr__(self) -> str:
        shown = {name: values for name, values in self._fields.items() if name[0] != "_"}
        lines = [f"  {name}: {tuple(values.shape)}" for name, values in shown.items()]
        return "\n".join([f"Prediction for {len(self):,} examples", *lines])


def _rows_at(index: object, examples: int) -> Tensor:
    """The numbers of the examples that a user's index picks, (n,) on the CPU."""
    if isinstance(index, slice):
        return torch.from_numpy(np.arange(*index.indices(examples)))
    picks = index.numpy(force=True) if isinstance(index, Tensor) else np.asarray(index)
    if isinstance(index, Tensor) and index.dtype == torch.uint8:  # a mask, as it is to torch
        picks = picks.astype(bool)
    elif not picks.size:
        picks = picks.astype(int)
    is_mask = picks.dtype == bool and picks.ndim == 1
    are_numbers = picks.dtype.kind in "iu" and picks.ndim <= 1
    if isinstance(index, tuple) or not (is_mask or are_numbers):
        raise TypeError(
            "A prediction is indexed by example alone: with a number, a slice, a list of numbers "
            "or a mask with one axis. For anything else, index an attribute, such as .mean."
        )
    return torch.from_numpy(np.arange(examples)[picks.reshape(-1)])


def has_field(prediction: Prediction, name: str) -> bool:
    """Whether the prediction holds the tensor of that name."""
    return name in prediction._fields


def target_form(prediction: object) -> TargetForm:
    """How the targets of a prediction, or of bare probabilities, are to be read."""
    return prediction._target_form if isinstance(prediction, Prediction) else _USUAL_TARGETS


def followed_positions(prediction: Prediction) -> Tensor | None:
    """For a prediction of next tokens, (batch, positions): where a real token has one after it."""
    return prediction._fields.get(FOLLOWED)


def real_novelties(prediction: Prediction) -> Tensor | None:
    """Which of a calibrated prediction's novelties are not those of padding, if that is known."""
    return prediction._fields.get(REAL)
