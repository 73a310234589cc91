"""A small model of each timm family and transformers sequence classifier, against plain autograd.

Results are kept as they come, so a run that is stopped goes on where it was.
"""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from fnmatch import fnmatch
from pathlib import Path

import torch
from torch import Tensor, nn

import subnetlap as sl
from experiments.checks import stock_models
from experiments.checks.stock_models import CLASSES, EXAMPLES, Built
from experiments.shared import models
from experiments.shared.command import note
from experiments.shared.datasets import Inputs
from experiments.shared.tables import table

LIBRARIES = {"timm": stock_models.timm_families, "transformers": stock_models.sequence_classifiers}
QUICK_NAMES = ["timm/test_vit_relpos", "transformers/t5", "transformers/mixtral"]
PER_TENSOR = 3
# Of a tensor's largest entry. Rounding flips a ReLU now and then, so float64 has the last word.
TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-4}
FLOOR = 1e-3  # of the largest of all entries, added to each tensor's: some are only rounding

Result = dict[str, str | float]  # as the JSON file holds it


class Outcome(StrEnum):
    """How a model fared. In the first two its Jacobian is right."""

    LAYERWISE = "wholly layer-wise"
    PARTLY = "partly"
    REFUSED = "refused"
    FAILED = "failed"
    WRONG = "wrong"
    NOT_BUILT = "not built"


def examine(build: Callable[[], Built]) -> Result:
    """Build a model, and compare its Jacobian with plain autograd's."""
    torch.manual_seed(0)
    try:
        model, x = build()
        reference = autograd_jacobian(model, x)
    except Exception as error:
        return {"outcome": Outcome.NOT_BUILT, "detail": _summary(error)}
    try:
        result = compare(model, x, *reference)
        if result["outcome"] == Outcome.WRONG:
            model = model.double()
            x = x.double() if isinstance(x, Tensor) else x
            result = compare(model, x, *autograd_jacobian(model, x))
    except sl.SubnetlapError as error:
        return {"outcome": Outcome.REFUSED, "detail": _summary(error)}
    except Exception as error:
        return {"outcome": Outcome.FAILED, "detail": _summary(error)}
    return result


def autograd_jacobian(model: nn.Module, x: Inputs) -> tuple[list[Tensor], Tensor]:
    """Choose a few entries of each tensor, and return them with their J (examples, C, S)."""
    weights = list(model.requires_grad_().parameters())
    entries: list[Tensor] = []
    rows = []
    # Not one example at a time: torch's BatchNorm backward is then wrong for some strides.
    for output in models.call(model, x).flatten():
        gradients = torch.autograd.grad(output, weights, retain_graph=True, materialize_grads=True)
        entries = entries or [_draw_entries(gradient.flatten()) for gradient in gradients]
        pairs = zip(gradients, entries, strict=True)
        rows.append(torch.cat([gradient.flatten()[chosen] for gradient, chosen in pairs]))
    jacobian = torch.stack(rows).unflatten(0, (EXAMPLES, CLASSES))
    if not (jacobian.isfinite().all() and jacobian.any()):
        raise ValueError("plain autograd gives no finite gradient")
    return entries, jacobian


def compare(model: nn.Module, x: Inputs, entries: list[Tensor], wanted: Tensor) -> Result:
    """Compute our Jacobian in those entries, and judge it against `wanted`."""
    starts = torch.tensor([0, *(weight.numel() for weight in model.parameters())]).cumsum(0)
    indices = torch.cat([start + chosen for start, chosen in zip(starts, entries, strict=False)])
    try:  # forced, the engine refuses if it cannot take every tensor on every chunk
        jacobian, _ = sl.jacobian(model, indices, x, "layerwise")
        result = {"outcome": Outcome.LAYERWISE, "detail": ""}
    except sl.UnsupportedModelError as refusal:
        plan = sl.plan(model, indices, x)
        jacobian, _ = sl.jacobian(model, indices, x, plan)
        result = {"outcome": Outcome.PARTLY, "detail": str(refusal)}
        slow = [name for name, engine in plan.engines.items() if engine != "layerwise"]
        if slow:
            why = plan.reasons[slow[0]].split(";")[0]
            result["detail"] = f"{len(slow)} of {len(plan.engines)} tensors, as {slow[0]} ({why})"
    counts = [len(chosen) for chosen in entries]
    floor = FLOOR * wanted.abs().max()
    pairs = zip(jacobian.split(counts, dim=2), wanted.split(counts, dim=2), strict=True)
    errors = [(a - b).abs().max() / (b.abs().max() + floor) for a, b in pairs if b.numel()]
    error = float(torch.stack(errors).max())
    if not error <= TOLERANCES[wanted.dtype]:
        result["outcome"] = Outcome.WRONG
    return result | {"error": error, "dtype": str(wanted.dtype), "tensors": len(entries)}


def report(results: Mapping[str, Result]) -> str:
    """Count each library's outcomes, and list the models that are not wholly layer-wise."""
    counts = []
    for library in LIBRARIES:
        outcomes = [results[key]["outcome"] for key in results if key.startswith(f"{library}/")]
        share = outcomes.count(Outcome.LAYERWISE) / max(len(outcomes), 1)
        counts.append([library, len(outcomes), *map(outcomes.count, Outcome), f"{share:.0%}"])
    exceptions = [
        [key, result["outcome"], result["detail"]]
        for key, result in results.items()
        if result["outcome"] != Outcome.LAYERWISE
    ]
    summary = table(["Library", "models", *Outcome, "layer-wise share of all"], counts)
    return summary + "\n\n" + table(["Model", "Outcome", "Detail"], exceptions)


def matching(patterns: Sequence[str]) -> dict[str, Callable[[], Built]]:
    """Return the builders whose "library/model" fits a pattern. Only those libraries are loaded."""
    builds = {}
    for library, list_models in LIBRARIES.items():
        if any(fnmatch(library, name.split("/")[0]) or "/" not in name for name in patterns):
            builds |= {f"{library}/{name}": build for name, build in list_models().items()}
    return {key: builds[key] for key in builds if any(fnmatch(key, name) for name in patterns)}


def _draw_entries(gradient: Tensor) -> Tensor:
    """Draw a few flat indices, where it can those with a gradient."""
    candidates = torch.randint(max(len(gradient), 1), (64,))[: 64 * len(gradient)].unique()
    if not gradient[candidates].any() and gradient.any():  # as in a table of tokens
        candidates = gradient.nonzero().flatten()
    scores = torch.rand(len(candidates)) + (gradient[candidates] != 0)
    return candidates[scores.argsort(descending=True)[:PER_TENSOR]]


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as 'timm/*' or '*/bert'")
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="FOLDER")
    parser.add_argument("--again", action="store_true", help="repeat those that have a result")
    parser.add_argument("--quick", action="store_true", help="without names, take only three")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "architectures.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    default_names = QUICK_NAMES if options.quick else ["*"]
    builds = matching(options.names or default_names)
    if not builds:
        sys.exit("No model has such a name; they are like 'timm/test_vit' and 'transformers/bert'.")
    for key, build in builds.items():
        if options.again or key not in results:
            start = time.process_time()
            with warnings.catch_warnings(action="ignore"):
                results[key] = examine(build) | {"seconds": round(time.process_time() - start, 1)}
            note(f"{key}: {json.dumps(results[key])}")
            path.write_text(json.dumps(results, indent=1))
    chosen = {key: results[key] for key in builds}
    print(report(chosen))
    bad = [key for key in chosen if chosen[key]["outcome"] in (Outcome.WRONG, Outcome.FAILED)]
    if bad:
        sys.exit(f"Wrong or failed: {', '.join(bad)}")


if __name__ == "__main__":
    main()
