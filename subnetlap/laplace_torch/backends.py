"""laplace-torch's curvature interfaces, on our engines.

Its likelihood objects still supply every loss, output Hessian and sample, so that all their options
mean what they mean there. Outputs are (batch, ..., C), and positions are independent.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from laplace import likelihoods
from laplace.curvature import CurvatureInterface, EFInterface, GGNInterface
from laplace.utils import Kron
from torch import Tensor

from ..data.batches import Batch, first_bad_row
from ..errors import SubnetlapError, check_count
from ..jacobians.chunk import Chunk
from ..jacobians.differentiator import Differentiator
from ..jacobians.directions import Directions
from ..jacobians.front import jacobian_in
from ..jacobians.planning.plan import Plan, check_engine
from ..jacobians.planning.sizes import RowRequest
from ..jacobians.session import Session
from ..model.calling import ModelCall
from ..model.layout import OutputLayout
from ..structures.registry import STRUCTURES
from ..subnet import parts_of
from ..support.devices import CPU, convert_like, float64_device, to_float64
from ..support.memory import DEFAULT_MEMORY_LIMIT, check_limit
from ..types import Inputs
from .conventions import batch_of, keeping_class_of, likelihood_on, subnet_of
from .kron import KronSums

# From some examples' outputs (batch, ..., C), targets and place, to directions (batch, ..., k, C).
_Vectors = Callable[[Tensor, Tensor, slice], Tensor]

# By the number of outputs. These exact types are also known to be positive semi-definite.
_HESSIAN_RANKS: dict[type, Callable[[int], int]] = {
    likelihoods.GaussianLikelihood: lambda width: width,
    likelihoods.BernoulliLikelihood: lambda width: width,
    likelihoods.CategoricalLikelihood: lambda width: max(1, width - 1),
    likelihoods.HeteroscedasticGaussianLikelihood: lambda width: max(1, width // 2),
}


class _Backend(CurvatureInterface):
    """What the two curvatures share: Jacobians, gradients, and summing rows."""

    _kept: Differentiator | None = None
    _kept_indices: Tensor | None = None  # the `subnetwork_indices` that it was made for

    def __init__(
        self,
        *args: object,
        engine: str = "auto",
        memory_limit: int = DEFAULT_MEMORY_LIMIT,
        **kwargs: object,
    ) -> None:
        check_engine(engine)
        self._engine = engine
        self._memory_limit = check_limit(memory_limit)
        super().__init__(*args, **kwargs)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_kept")}

    @property
    def plan(self) -> Plan:
        """The engines of the latest batch."""
        return (self._kept or self._differentiator(by_layer=False)).plan

    def jacobians(self, x: Inputs, enable_backprop: bool = False) -> tuple[Tensor, Tensor]:
        """J (*f.shape, S) and f. With `enable_backprop`, both are differentiable in `x`."""
        if self.last_layer:
            return super().jacobians(x, enable_backprop)
        with self._open(x, enable_backprop=enable_backprop) as (session, batch):
            return jacobian_in(session, batch)

    def selected_output_jacobians(
        self, x: Inputs, outputs: Tensor, enable_backprop: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The rows (batch, k, S) of J for `outputs` (batch,) or (batch, k), and all of f."""
        if self.last_layer:
            return super().selected_output_jacobians(x, outputs, enable_backprop)
        with self._open(x, enable_backprop=enable_backprop) as (session, batch):
            shape = session.output_shape(batch)
            if len(shape) != 1 or outputs.shape[:1] != (len(batch),) or outputs.ndim > 2:
                raise SubnetlapError(
                    f"Output selectors must match the input batch size, for flat outputs; got "
                    f"{tuple(outputs.shape)} for outputs of shape {(len(batch), *shape)}."
                )
            chosen = outputs.reshape(len(batch), 1, -1).long()
            if ((chosen < 0) | (chosen >= shape[0])).any():
                raise SubnetlapError(f"Output selectors must lie in 0..{shape[0] - 1}.")

            def choose_directions(f: Tensor, place: slice) -> Directions:
                units = torch.nn.functional.one_hot(chosen[place], shape[0])
                return Directions(convert_like(units, f), OutputLayout(shape, 1))

            return _gather(session.chunks(batch, RowRequest(chosen.shape[2]), choose_directions))

    def gradients(self, x: Inputs, y: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of `lossfunc` at each position, (batch × positions, S), and its sum."""
        if self.last_layer:
            return super().gradients(x, y)
        with self._open(x, y) as (session, batch):
            rows, f = _gather(_chunks(session, batch, self._loss_gradients, count=1))
        return rows.flatten(0, 1), self._loss(f, y.to(f.device)).detach()

    def full(self, x: Inputs, y: Tensor, **kwargs: object) -> tuple[Tensor, Tensor]:
        """The batch's loss and its curvature (S, S)."""
        return self._curvature(x, y, "full")

    def diag(self, x: Inputs, y: Tensor, **kwargs: object) -> tuple[Tensor, Tensor]:
        """The batch's loss and its curvature's diagonal (S,)."""
        return self._curvature(x, y, "diag")

    def _loss_gradients(self, f: Tensor, y: Tensor, place: slice) -> Tensor:
        self._check_targets(f, y)
        flat = f.detach().reshape(-1, f.shape[-1]).requires_grad_()
        loss = self.lossfunc(flat, y.reshape(len(flat), *y.shape[f.ndim - 1 :]))
        return torch.autograd.grad(loss, flat)[0].view(f.shape).unsqueeze(-2)

    def _summed(
        self, session: Session, batch: Batch, vectors: _Vectors, count: int, structure: str
    ) -> tuple[Tensor, Tensor]:
        """The batch's loss, and RᵀR or its diagonal, summed in float64 and then rounded once."""
        total = STRUCTURES[structure](parts_of(session.subnet), float64_device(session.device))
        outputs = []
        for chunk in _chunks(session, batch, vectors, count, total.row_bytes):
            outputs.append(chunk.outputs)
            for rows in chunk.pieces():
                total.add(rows)
            del chunk, rows
        f = torch.cat(outputs)
        diagonal = total.independent_values()
        curvature = total.dense() if diagonal is None else diagonal
        assert batch.targets is not None
        loss = self.factor * self._loss(f, batch.targets.to(f.device))
        return loss.detach(), curvature.to(f.dtype).to(f.device)

    @contextmanager
    def _open(
        self,
        x: Inputs,
        y: Tensor | None = None,
        enable_backprop: bool = False,
        by_layer: bool = False,
    ) -> Iterator[tuple[Session, Batch]]:
        differentiable = enable_backprop and torch.is_grad_enabled()
        differentiator = self._differentiator(by_layer)
        with differentiator.open(differentiable) as session, keeping_class_of(x, self.model):
            batch = differentiator.assign_roles(batch_of(x, y))
            yield session, batch if differentiable else batch.map(Tensor.detach)

    def _differentiator(self, by_layer: bool) -> Differentiator:
        """One for as long as the indices stay the same, so that the guards run once."""
        indices = self.subnetwork_indices
        kept = self._kept
        with torch.inference_mode(False):
            if indices is not None:
                indices = torch.as_tensor(indices, device=CPU).clone()
            same_indices = np.array_equal(self._kept_indices, indices)  # type: ignore[arg-type]
            if kept is None or not same_indices or kept.findings.by_layer != by_layer:
                subnet = subnet_of(self.model, self.params, indices)
                call = ModelCall(self.model)
                kept = Differentiator(call, subnet, self._engine, self._memory_limit, by_layer)
                self._kept = kept
                self._kept_indices = indices
            kept.findings.allow_for_new_weights(self.model)
        return kept


class SubnetGGN(_Backend, GGNInterface):
    """The GGN, or with `stochastic=True` the Monte Carlo Fisher, for `Laplace(..., backend=)`.

    Beside `GGNInterface`'s arguments, `backend_kwargs` may hold `engine` and `memory_limit`.

    >>> from laplace import Laplace
    >>> backend = sl.laplace_torch.SubnetGGN
    >>> la = Laplace(nn.Linear(4, 3), "classification", "all", "full", backend=backend)
    """

    def _curvature(self, x: Inputs, y: Tensor, structure: str) -> tuple[Tensor, Tensor]:
        if self.last_layer or not self._has_root:
            # A user's own Hessian may have no real root. This form needs none, and only our J.
            return getattr(GGNInterface, structure)(self, x, y)
        with self._open(x, y) as (session, batch):
            vectors, count = self._directions(session, batch, structure)
            return self._summed(session, batch, vectors, count, structure)

    def kron(self, x: Inputs, y: Tensor, N: int, **kwargs: object) -> tuple[Tensor, Kron]:
        """The batch's loss and its Kronecker factors, for a data set of N examples."""
        if not self._has_root:
            return super().kron(x, y, N, **kwargs)
        with self._open(x, y, by_layer=True) as (session, batch):
            observed = self._observed(y, _layout(session, batch).positions)
            sums = KronSums(session.parts, float64_device(session.device), observed)
            vectors, count = self._directions(session, batch, "kron")
            outputs = []
            for chunk in _chunks(session, batch, vectors, count, by_layer=True):
                outputs.append(chunk.outputs)
                for number, rows in enumerate(chunk.pieces()):
                    sums.add(rows, chunk.place, count_inputs=not number)
                del chunk, rows
        f = torch.cat(outputs)
        return (self.factor * self._loss(f, y.to(f.device))).detach(), sums.result(N, f)

    @property
    def _has_root(self) -> bool:
        return self.stochastic or type(self.likelihood) in _HESSIAN_RANKS

    def _observed(self, y: Tensor, positions: int) -> Tensor:
        """(batch, positions): the targets that are not ignored."""
        likelihood = self.likelihood
        if isinstance(likelihood, likelihoods.CategoricalLikelihood) and not y.is_floating_point():
            return (y != likelihood.ignore_index).reshape(len(y), -1)
        return y.new_ones(len(y), positions, dtype=torch.bool)

    def _directions(self, session: Session, batch: Batch, structure: str) -> tuple[_Vectors, int]:
        """How to find them, and how many there are at each position."""
        if self.stochastic:
            self._check_mc_fisher(structure)
            drawn = self._sampled_gradients(session, batch)
            return lambda f, y, place: drawn[place], drawn.shape[-2]
        count = _HESSIAN_RANKS[type(self.likelihood)](_layout(session, batch).width)

        def root(f: Tensor, y: Tensor, place: slice) -> Tensor:
            f = to_float64(f)
            hessian = likelihood_on(f.device, self.likelihood).output_hessian(f, y.to(f.device))
            values, vectors = torch.linalg.eigh(hessian)
            return (vectors * values.clamp(min=0).sqrt().unsqueeze(-2)).mT[..., -count:, :]

        return root, count

    def _sampled_gradients(self, session: Session, batch: Batch) -> Tensor:
        """(batch, ..., k, C), drawn all at once, so that a seed gives laplace-torch's draws."""
        assert batch.targets is not None
        step = session.chunk_examples(batch, RowRequest(1))
        pieces = (batch[start : start + step] for start in range(0, len(batch), step))
        with torch.no_grad():
            f = torch.cat([session.sandbox.run(piece.to(session.device)) for piece in pieces])
        f, y = _checked(f, batch.targets, first=0)
        draws = range(check_count("num_samples", self.num_samples))
        gradients = [self.likelihood.output_gradient(f, self.likelihood.sample(f)) for _ in draws]
        observed = self._observed(y, f.shape[1:-1].numel()).reshape(*f.shape[:-1], 1, 1)
        slopes = torch.stack(gradients, dim=-2) * observed
        slopes = to_float64(slopes) / math.sqrt(len(draws))
        return slopes if len(draws) <= f.shape[-1] else torch.linalg.qr(slopes, mode="r").R


class SubnetEF(_Backend, EFInterface):
    """The empirical Fisher, with a gradient for each position, for `Laplace(..., backend=)`.

    Beside `EFInterface`'s arguments, `backend_kwargs` may hold `engine` and `memory_limit`.

    >>> from laplace import Laplace
    >>> backend = sl.laplace_torch.SubnetEF
    >>> la = Laplace(nn.Linear(4, 3), "classification", "all", "full", backend=backend)
    """

    def _curvature(self, x: Inputs, y: Tensor, structure: str) -> tuple[Tensor, Tensor]:
        if self.last_layer:
            return getattr(EFInterface, structure)(self, x, y)
        with self._open(x, y) as (session, batch):
            loss, curvature = self._summed(session, batch, self._loss_gradients, 1, structure)
        return loss, curvature.mul_(self._curvature_factor)


def _layout(session: Session, batch: Batch) -> OutputLayout:
    shape = session.output_shape(batch)
    return OutputLayout(shape, len(shape) or None)


def _chunks(
    session: Session,
    batch: Batch,
    vectors: _Vectors,
    count: int,
    row_bytes: int = 0,
    by_layer: bool = False,
) -> Iterator[Chunk]:
    """Chunks with `count` directions at each position, from laplace-torch's likelihood."""
    layout = _layout(session, batch)

    def choose_directions(outputs: Tensor, place: slice) -> Directions:
        assert batch.targets is not None
        f, y = _checked(outputs, batch.targets[place], place.start)
        return Directions(vectors(f, y, place).reshape(len(f), -1, count, layout.width), layout)

    example_bytes = 32 * layout.positions * layout.width * (count + 1)
    request = RowRequest(layout.positions * count, row_bytes=row_bytes, example_bytes=example_bytes)
    request = replace(request, keeps_outer_products=by_layer, sums_directions=by_layer)
    return session.chunks(batch, request, choose_directions)


def _checked(f: Tensor, y: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """Finite outputs with an axis after the batch, and targets that autograd may keep."""
    row = first_bad_row(f.isfinite())
    if row is not None:
        raise SubnetlapError(
            f"The model's output for row {first + row} of the batch (counting from 0) holds NaN or "
            "infinity; drop that example, or mend the model."
        )
    y = y.to(f.device, copy=True)
    return (f.unsqueeze(1), y.unsqueeze(1)) if f.ndim == 1 else (f, y)


def _gather(chunks: Iterator[Chunk]) -> tuple[Tensor, Tensor]:
    """All rows (batch, K, S), and the outputs."""
    matrices = []
    outputs = []
    for chunk in chunks:
        matrices.append(torch.cat([rows.matrix() for rows in chunk.pieces()], dim=1))
        outputs.append(chunk.outputs)
    f = torch.cat(outputs)
    return torch.cat(matrices).to(f.dtype), f
