"""Turn the library's public results into flat dicts of tensors."""

from collections.abc import Mapping

import torch

import subnetlap as sl

RISKS = 0.2, 0.35, 0.5, 0.56, 0.62  # several, so that one accepts some rows and not all
FIELDS = (
    "mean",
    "variance",
    "covariance",
    "joint_covariance",
    "probs",
    "classes",
    "entropy",
    "mutual_information",
    "target_mean",
    "noise_variance",
    "epistemic_variance",
    "total_variance",
    "novelty",
)


def flat(result, path=""):
    """Every tensor, number and text in a nested result, as a tensor under its dotted path."""
    if isinstance(result, sl.Prediction):
        result = fields(result)
    if isinstance(result, Mapping):
        found = {}
        for name, value in result.items():
            found.update(flat(value, f"{path}.{name}" if path else str(name)))
        return found
    if result is None:
        return {}
    if isinstance(result, torch.Tensor):
        return {path: result.detach()}
    if isinstance(result, str):
        return {f"{path}={result}": torch.tensor(True)}
    if isinstance(result, bool | int):
        return {path: torch.tensor(result)}
    return {path: torch.tensor(result, dtype=torch.float64)}


def fields(prediction):
    """The attributes that a prediction has, and its Gaussian intervals if it has any."""
    found = {}
    for name in FIELDS:
        try:
            found[name] = getattr(prediction, name)
        except (AttributeError, sl.SubnetlapError):
            continue
    if "total_variance" in found:
        found["interval"] = torch.stack(prediction.interval(0.9))
        found["mean_interval"] = torch.stack(prediction.interval(0.9, noise=False))
    return found


def decisions(prediction):
    """A calibrated prediction's attributes, and the decisions that have guarantees."""
    if isinstance(prediction, Mapping):
        return {name: decisions(head) for name, head in prediction.items()}
    found = fields(prediction)
    found["p_value"] = prediction.novelty_p_value
    if "probs" in found:
        found["set"] = prediction.prediction_set(0.8)
        for risk in RISKS:
            found[f"accepted_at_{risk}"] = prediction.accepted(risk, confidence=0.6)
    if "total_variance" in found:
        found["conformal"] = torch.stack(prediction.interval(0.8, conformal=True))
    return found


def settings(laplace):
    """What tuning and calibrating choose."""
    return {"prior": laplace.prior_precision, "noise": laplace.noise_std}


def report(result):
    """A report's estimates and standard errors, for each metric in the order of the methods."""
    if isinstance(result, Mapping):
        return {name: report(head) for name, head in result.items()}
    found = {"temperature": result.temperature, "examples": result.examples}
    for title, table in ("scores", result.scores), ("differences", result.differences):
        for metric, estimates in table.items():
            methods = sorted(estimates)
            initials = "".join(method[0] for method in methods)
            found[f"{title}.{metric}.{initials}"] = [tuple(estimates[each]) for each in methods]
    return found


def served(module, inputs):
    """A module's answer to one request, and whether it can be exported."""
    answer = module(**inputs) if isinstance(inputs, dict) else module(inputs)
    return {"exportable": module.exportable, **answer}
