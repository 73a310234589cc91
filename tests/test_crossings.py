"""Features cross at random, and whatever should not change the numbers does not.

Each seed draws a problem and a way to present it, whose results must be those of the plainest way.
`pytest tests/test_crossings.py --crossings 500` tries more seeds.
"""

import pytest
import torch

import subnetlap as sl
from tests.helpers.problems.crossed import SUBNETS, Presentation, Presented, Problem

pytestmark = pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")

FIRST, SECOND, MORE = range(9), range(9, 14), range(14, 19)
VALIDATION, NEW = range(19, 49), range(49, 55)
LEVEL = 0.5
FIELDS = "mean", "variance", "probs", "total_variance", "novelty", "novelty_p_value"
EXACT, SEARCHED = 1e-7, 1e-4


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--crossings")))


def test_a_presentation_changes_no_number(seed, tmp_path):
    problem = Problem.drawn(seed)
    presentation = Presentation.drawn(seed)
    print(problem, presentation, sep="\n")  # pytest shows this after a failure
    compare(problem, presentation, tmp_path / "posterior.safetensors")


def compare(problem, presentation, path):
    wanted = results(Presented(problem, plainest(problem, presentation), NEW.stop), path)
    found = results(Presented(problem, presentation, NEW.stop), path)
    assert {"mean 0", "variance 0", "novelty 0"} <= set(found) <= set(wanted)
    if presentation.asked == "predict":
        assert set(found) == set(wanted)
    tolerance = SEARCHED if problem.finish else EXACT
    for name, values in found.items():
        assert values.isfinite().all(), name
        floor = tolerance * float(wanted[name].abs().max())
        where = f"{name}: {{}}".format
        torch.testing.assert_close(values, wanted[name], rtol=0, atol=floor, msg=where)


def plainest(problem, presentation):
    """A lone output, except where a head is tuned in another way.

    A head's noise is found before its prior, and its distance from the training data is one for
    each text, and not for each token.
    """
    finds_noise = "regression" in problem.likelihoods and problem.finish is not None
    reads_distances = problem.network == "tokens" and problem.finish == "calibrate"
    if presentation.heads != "plain" and (finds_noise or reads_distances):
        return Presentation(heads="tuple")
    return Presentation()


def results(case, path):
    """Every number that is compared, in float64, by its name and its head's number."""
    laplace = posterior(case, path)
    found = {"precision": laplace.precision(), "examples": laplace.examples}
    if case.problem.update != "inputs":
        found["evidence"] = laplace.log_evidence()
    for head, report in enumerate(case.unpack(laplace.evaluate(case.labelled(NEW)))):
        found[f"nll {head}"] = report.scores["nll"]["laplace"][0]
    ask = served if case.presentation.asked == "module" else predicted
    for head, fields in enumerate(ask(laplace, case)):
        found |= {f"{name} {head}": values for name, values in fields.items()}
    return {name: torch.as_tensor(values, dtype=torch.float64) for name, values in found.items()}


def posterior(case, path):
    laplace = None
    for name, step in ("fit", fitted), ("update", updated), ("finish", finished):
        laplace = step(laplace, case)
        if case.presentation.saved_after == name:
            laplace.save(path)
            laplace = sl.load(path, case.model, adapter=case.adapter, progress=False)
    return laplace


def fitted(_, case):
    problem = case.problem
    # What `fit` chooses for itself may depend on how many examples it sees.
    chooses = problem.structure == "auto" or problem.subnet == "default"
    at_once = case.presentation.fitted_at_once or chooses
    laplace = sl.fit(
        case.model,
        case.labelled(range(SECOND.stop) if at_once else FIRST),
        case.presentation.pack(problem.likelihoods),
        SUBNETS[problem.subnet],
        structure=problem.structure,
        curvature="ggn",
        adapter=case.adapter,
        progress=False,
    )
    return laplace if at_once else laplace.update(case.labelled(SECOND))


def updated(laplace, case):
    if case.problem.update is None:
        return laplace
    if case.problem.update == "inputs":
        return laplace.update(case.unlabelled(MORE))
    return laplace.update(case.labelled(MORE), move_mean=case.problem.update == "move_mean")


def finished(laplace, case):
    if case.problem.finish == "tune":
        return laplace.tune(case.labelled(VALIDATION))
    if case.problem.finish == "calibrate":
        return laplace.calibrate(case.labelled(VALIDATION))
    return laplace


def predicted(laplace, case):
    """For each head, the fields of one prediction over all batches of the new inputs."""
    batches = [case.arguments(part) for part in case.cut(NEW)]
    heads = case.unpack(laplace.predict(case.unlabelled(NEW)))
    for likelihood, prediction in zip(case.problem.likelihoods, heads, strict=True):
        fields = {name: getattr(prediction, name, None) for name in FIELDS}
        if case.problem.finish == "calibrate":
            fields["decided"] = decided(prediction, likelihood)
        present = {name: values for name, values in fields.items() if values is not None}
        yield {name: at_real(values, case, batches) for name, values in present.items()}


def decided(prediction, likelihood):
    if likelihood in ("regression", "heteroscedastic"):
        return torch.stack(prediction.interval(LEVEL, conformal=True), dim=-1)
    return prediction.prediction_set(LEVEL)


def served(laplace, case):
    """For each head, the fields that a module gives for the new inputs, as one request."""
    request = case.arguments(NEW)
    for answer in case.unpack(laplace.to_module()(**request)):
        yield {name: at_real(values, case, [request]) for name, values in answer.items()}


def at_real(values, case, batches):
    """Leave out the padding's values. `predict` fills shorter batches up on the right."""
    if case.problem.network != "tokens":
        return values
    masks = [row.bool() for batch in batches for row in batch["attention_mask"]]
    return torch.cat([row[: len(mask)][mask] for row, mask in zip(values, masks, strict=True)])
