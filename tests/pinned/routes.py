"""The pinned cases. Each builds a tiny problem and runs one route through the public interface.

`ROUTES` maps a case's name to a function that returns a flat dict of tensors, and `TOLERANCES`
to the relative error that it is allowed.

Draws from "gram" and "kron" posteriors depend on the signs of eigenvectors, which differ between
machines. So routes that draw weights use "full" and "diag", or run under `fixed_signs`.
"""

from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import subnetlap as sl
from tests.data import make_v1, make_v2, make_v2_parts
from tests.pinned import kept, problems
from tests.pinned.problems import mlp, rows
from tests.pinned.readings import decisions, flat, report, served, settings

EXACT = 1e-7  # a closed formula in float64
SEARCHED = 1e-3  # an optimiser's result is involved
SINGLE = 2e-4  # a closed formula in float32

STRUCTURES = "full", "gram", "diag", "kron"
KINDS = "classification", "regression", "bernoulli", "heteroscedastic", "poisson"
TWO_KINDS = "classification", "regression"
DRAWABLE = "full", "diag"
SMALL_LIMIT = 100_000
KEPT_FOLDER = Path(make_v1.__file__).parent

ROUTES = {}
TOLERANCES = {}


def case(tolerance, *choices):
    """Register a function as one case for each combination of its arguments' choices."""

    def run(function, arguments):
        return flat(function(*arguments))

    def register(function):
        for arguments in product(*choices):
            name = "_".join([function.__name__, *arguments])
            ROUTES[name] = partial(run, function, arguments)
            TOLERANCES[name] = tolerance
        return function

    return register


@contextmanager
def fixed_signs():
    """Make `torch.linalg.eigh` give eigenvectors whose largest entry is positive."""
    original = torch.linalg.eigh

    def eigh(matrix, *arguments, **options):
        result = original(matrix, *arguments, **options)
        values, vectors = result
        largest = vectors.abs().argmax(dim=-2, keepdim=True)
        return type(result)((values, vectors * vectors.gather(-2, largest).sign()))

    with mock.patch("torch.linalg.eigh", eigh):
        yield


def problem_named(name):
    """The MLP for a likelihood's name, or else the problem of that name."""
    return mlp(name) if name in KINDS else getattr(problems, name)()


@cache
def calibrated(name, structure, last_layer=False):
    """A problem and its calibrated posterior. Cases share them, as a posterior is immutable."""
    problem = problem_named(name)
    subnet = sl.select.LastLayer() if last_layer else None
    return problem, problem.fit(structure, subnet).calibrate(problem.validation)


def outcome(laplace, problem):
    """A tuned posterior's prior and noise, and the variances that follow from them."""
    return {**settings(laplace), "variance": laplace.predict(problem.few).variance}


def calibration(laplace, problem):
    """A calibrated posterior's prior and noise, and its decisions on the new inputs."""
    return {**settings(laplace), **decisions(laplace.predict(problem.new))}


# Predicting


@case(EXACT, STRUCTURES, KINDS)
def predict(structure, kind):
    problem = mlp(kind)
    laplace = problem.fit(structure)
    return {
        "": laplace.predict(problem.few, joint=True),
        "plain": laplace.predict(problem.few).variance,
        "evidence": laplace.log_evidence(),
        "precision": laplace.precision(),
    }


@case(SINGLE, ("full", "kron"))
def predict_float32(structure):
    problem = mlp(dtype=torch.float32)
    laplace = problem.fit(structure)
    return {"": laplace.predict(problem.few), "module": served(laplace.to_module(), problem.few)}


@case(EXACT, ("full", "gram", "diag"))
def predict_subnet_with_priors(structure):
    problem = mlp("regression")
    subnet = sl.Subnet.from_indices(problem.model, list(range(85, 0, -4)))
    laplace = problem.fit(structure, subnet, noise_std=0.5, scale_prior=True)
    replaced = laplace.replace(
        prior_precision={"0": 10.0, "*": 0.5}, prior_mean=0.1, noise_std=0.25, temperature=2.0
    )
    return {
        "fitted": laplace.predict(problem.few).total_variance,
        "replaced": replaced.predict(problem.few).total_variance,
        "evidence": replaced.log_evidence(),
    }


@case(EXACT, ("mc", "ef"), ("full", "kron"))
def curvature(kind, structure):
    problem = mlp()
    return {"variance": problem.fit(structure, curvature=kind).predict(problem.few).variance}


@case(EXACT, ("sobol", "mc", "probit", "bridge", "sampled", "network"))
def link(name):
    problem = mlp()
    options = {"samples": 40, "seed": 3} if name in ("mc", "sampled", "network") else {}
    return problem.fit("full").predict(problem.few, name, **options)


@case(EXACT, ("sampled", "network"), ("regression", "bernoulli"))
def link_diag(name, kind):
    problem = mlp(kind)
    return problem.fit("diag").predict(problem.few, name, samples=40, seed=3)


@case(EXACT, STRUCTURES)
def top_k_of_few(structure):
    problem = mlp(outputs=7)
    return problem.fit(structure).predict(problem.few, top_k=2)


@case(EXACT, DRAWABLE)
def top_k_of_many(structure):
    problem = mlp(outputs=90)
    laplace = problem.fit(structure, sl.select.Named("2"))
    return {"": laplace.predict(problem.few, top_k=3), "all": laplace.predict(problem.few).probs}


@case(SEARCHED, ("diag", "kron"))
def top_k_calibrated(structure):
    problem = mlp(outputs=90, held_out=120)
    return problem.fit(structure).calibrate(problem.validation).predict(problem.few, top_k=3)


def input_gradients(laplace, problem):
    """The gradients in the input of three of a classifier's attributes."""
    x = problem.few.clone().requires_grad_()
    prediction = laplace.predict(x, differentiable=True)
    found = {"probs": prediction.probs}
    for name in "variance", "mutual_information", "novelty":
        total = getattr(prediction, name).sum()
        found[f"gradient.{name}"] = torch.autograd.grad(total, x, retain_graph=True)[0]
    return found


@case(EXACT, STRUCTURES)
def differentiable(structure):
    problem = mlp()
    return input_gradients(problem.fit(structure), problem)


@case(SEARCHED, ("full", "kron"))
def differentiable_calibrated(structure):
    problem, laplace = calibrated("classification", structure)
    return input_gradients(laplace, problem)


@case(EXACT, ("tagger", "conv", "heads"), STRUCTURES)
def predict_on(name, structure):
    problem = problem_named(name)
    laplace = problem.fit(structure)
    return {"": laplace.predict(problem.few), "evidence": laplace.log_evidence()}


@case(EXACT, DRAWABLE, ("classification", "regression", "heads"))
def sample(structure, name):
    problem = problem_named(name)
    laplace = problem.fit(structure)
    return {
        "weights": laplace.sample(4, seed=1),
        "outputs": laplace.sample_outputs(problem.few, 4, seed=1),
        "network": laplace.sample_outputs(problem.few, 4, linearised=False, seed=1),
        "targets": laplace.sample_targets(problem.few, 4, seed=1),
    }


@case(EXACT)
@fixed_signs()
def sample_kron_regression():
    return sample("kron", "regression")


@case(EXACT, ("gram", "kron"))
def sample_distances(structure):
    """The draws' squared distances under the precision, in which eigenvectors' signs cancel."""
    problem = mlp("regression")
    laplace = problem.fit(structure)
    centre, _ = laplace.subnet.split(problem.model)
    offsets = laplace.sample(4, seed=1) - centre
    return {"distances": (offsets @ laplace.precision() * offsets).sum(dim=1)}


@case(EXACT, ("full", "kron"))
def per_example_noise(structure):
    problem = mlp("regression")
    x, y = problem.train[0]
    problem.train = [(x, y, 0.25 + x[:, 0].abs())]
    laplace = problem.fit(structure, noise_std="per_example")
    return {"": laplace.predict(problem.few), "evidence": laplace.log_evidence()}


@case(SEARCHED)
def per_example_noise_tuned():
    problem = mlp("regression")
    for data in problem.train, problem.validation:
        x, y = data[0]
        data[0] = x, y, 0.25 + x[:, 0].abs()
    laplace = problem.fit("full", noise_std="per_example")
    return {
        "tuned": outcome(laplace.tune(problem.validation), problem),
        "calibrated": calibration(laplace.calibrate(problem.validation), problem),
    }


@case(EXACT, ("small", "large"))
def default_fit(size):
    problem = mlp(width=56 if size == "large" else 6)
    laplace = sl.fit(problem.model, problem.train, problem.likelihood)
    return {
        "": laplace.predict(problem.few),
        "structure": laplace.structure,
        "weights": len(laplace.subnet),
        "evidence": laplace.log_evidence(),
    }


# Tuning


@case(SEARCHED, STRUCTURES, TWO_KINDS)
def tune(structure, kind):
    problem = mlp(kind)
    laplace = problem.fit(structure)
    return {
        "evidence": outcome(laplace.tune(), problem),
        "data": outcome(laplace.tune(problem.validation), problem),
    }


@case(SEARCHED, ("bernoulli", "heteroscedastic", "poisson", "tagger", "conv"))
def tune_on(name):
    problem = problem_named(name)
    laplace = problem.fit("kron")
    return {
        "evidence": outcome(laplace.tune(), problem),
        "data": outcome(laplace.tune(problem.validation), problem),
    }


@case(SEARCHED, STRUCTURES, TWO_KINDS)
def tune_separately(structure, kind):
    """A prior for each of two patterns, and for regression a noise for each output."""
    problem = mlp(kind, held_out=120)
    laplace = problem.fit(structure, prior_precision={"4": 1.0, "*": 2.0})
    on_data = laplace.tune(problem.validation, separately=True, bounds=(0.1, 1000.0))
    return {
        "evidence": outcome(laplace.tune(separately=True), problem),
        "data": outcome(on_data, problem),
    }


@case(SEARCHED)
def tune_with_given_noises():
    problem = mlp("regression")
    laplace = problem.fit("full", noise_std=torch.tensor([0.5, 0.75]))
    return {
        "scaled": outcome(laplace.tune(problem.validation), problem),
        "kept": outcome(laplace.tune(noise=False), problem),
        "by_layer": outcome(laplace.tune(separately=True), problem),
    }


# Calibrating and evaluating


@case(SEARCHED, ("full", "kron"), (*KINDS, "tagger", "conv", "heads"))
@case(SEARCHED, ("gram", "diag"), TWO_KINDS)
def calibrate(structure, name):
    problem, laplace = calibrated(name, structure)
    return calibration(laplace, problem)


@case(SEARCHED, ("shifted", "tolerance"), TWO_KINDS)
def calibrate_with(option, kind):
    problem = mlp(kind, held_out=150)
    options = {option: problem.shifted if option == "shifted" else 0.03}
    return calibration(problem.fit("kron").calibrate(problem.validation, **options), problem)


def scores(laplace, problem, name):
    found = report(laplace.evaluate(problem.test, unfamiliar=problem.unfamiliar))
    if name == "tagger":
        # Texts that start alike have tied probabilities, whose ranks are decided by rounding.
        return {key: value for key, value in found.items() if "error_auroc" not in key}
    return found


@case(SEARCHED, (*KINDS, "tagger"))
def evaluate(name):
    problem = problem_named(name)
    return scores(problem.fit("full"), problem, name)


@case(SEARCHED, (*TWO_KINDS, "tagger", "heads"))
def evaluate_calibrated(name):
    problem, laplace = calibrated(name, "kron")
    return scores(laplace, problem, name)


# Under a memory limit so small that only a sample of the data is kept


@case(SEARCHED)
def bounded_calibrate():
    problem = mlp(held_out=400)
    laplace = problem.fit("kron", memory_limit=6 * SMALL_LIMIT)
    return calibration(laplace.calibrate(problem.validation), problem)


@case(SEARCHED)
def bounded_evaluate():
    problem = mlp(held_out=600)
    laplace = problem.fit("diag", memory_limit=SMALL_LIMIT)
    return report(laplace.evaluate(problem.test, unfamiliar=problem.unfamiliar))


@case(SEARCHED)
def bounded_tune():
    """The inputs are wide, so that few of them fill the sample under a limit that is not slow."""
    problem = mlp("regression", features=512)
    laplace = problem.fit("full", sl.select.Named("4"), memory_limit=50 * SMALL_LIMIT)
    tuned = laplace.tune(problem.validation, separately=True, bounds=(0.1, 1000.0))
    return outcome(tuned, problem)


@case(EXACT)
def bounded_select():
    problem = mlp(held_out=900)
    problem.train = problem.validation
    laplace = problem.fit("diag", sl.select.Greedy(30), memory_limit=SMALL_LIMIT)
    return {"indices": laplace.subnet.indices}


# Updating and selecting


@case(EXACT, STRUCTURES, TWO_KINDS)
def update(structure, kind):
    problem = mlp(kind, held_out=20)
    laplace = problem.fit(structure)
    labelled = laplace.update(problem.validation)
    moved = laplace.update(problem.validation, move_mean=True)
    return {
        "labelled": labelled.predict(problem.few).variance,
        "labelled.evidence": labelled.log_evidence(),
        "examples": labelled.examples,
        "inputs": laplace.update(problem.unfamiliar).predict(problem.few).variance,
        "moved.mean": moved.predict(problem.few).mean,
        "moved.variance": moved.predict(problem.few).variance,
        "moved.evidence": moved.log_evidence(),
    }


@case(EXACT, ("Greedy", "LargestGradient", "LargestVariance"), ("regression", "conv"))
def select(name, problem_name):
    problem = problem_named(problem_name)
    subnet = getattr(sl.select, name)(15)(problem.model, problem.train, problem.likelihood)
    return {"indices": subnet.indices}


# Heads and preferences


@case(SEARCHED, ("full", "kron"))
def heads_tuned(structure):
    problem = problems.heads()
    laplace = problem.fit(structure, noise_std={"size": 0.75})
    tuned = laplace.tune(problem.validation)
    return {
        "evidence": settings(laplace.tune()),
        "data": settings(tuned),
        "variance": tuned.predict(problem.few)["size"].total_variance,
    }


@case(EXACT, ("full", "kron"))
def preference(structure):
    problem = problems.preference()
    laplace = problem.fit(structure)
    return {
        "reward": laplace.predict(problem.few),
        "compare": laplace.compare(problem.few, problem.new[3:6]),
        "evidence": laplace.log_evidence(),
    }


@case(SEARCHED, ("full", "kron"))
def preference_calibrated(structure):
    problem = problems.preference()
    laplace = problem.fit(structure).calibrate(problem.validation)
    return {
        **settings(laplace),
        "reward": laplace.predict(problem.few),
        "compare": decisions(laplace.compare(problem.new, problem.new.flip(0))),
        "module": served(laplace.to_module(), problem.few),
    }


# A vocabulary, whose variances come from a few draws of the weights


def language_posterior(structure):
    problem = problems.language()
    return problem, problem.fit(structure, sl.select.Named("mix"))


def generated(laplace, problem):
    """The prediction of three tokens that follow prompts of two."""
    tokens = problem.new["input_ids"][:, :2]
    answer = torch.from_numpy(np.random.default_rng(7).integers(problems.VOCABULARY, size=(3, 3)))
    prompt = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return laplace.predict_generated(torch.cat([tokens, answer], dim=1), prompt)


@case(EXACT, DRAWABLE)
def drawn_predict(structure):
    problem, laplace = language_posterior(structure)
    return {
        "": laplace.predict(problem.new),
        "top_k": laplace.predict(problem.new, top_k=3),
        "generated": generated(laplace, problem),
    }


@case(SEARCHED, DRAWABLE)
def drawn_calibrate(structure):
    problem, laplace = language_posterior(structure)
    laplace = laplace.calibrate(problem.validation)
    return {
        **calibration(laplace, problem),
        "top_k": laplace.predict(problem.new, top_k=3),
        "generated": generated(laplace, problem),
        "report": report(laplace.evaluate(problem.test, unfamiliar=problem.unfamiliar)),
    }


@case(EXACT)
@fixed_signs()
def drawn_predict_kron():
    return drawn_predict("kron")


@case(SEARCHED)
@fixed_signs()
def drawn_calibrate_kron():
    return drawn_calibrate("kron")


@case(SEARCHED)
def drawn_tune():
    problem, laplace = language_posterior("full")
    return outcome(laplace.tune([rows(problem.validation[0], 12)]), problem)


@case(SEARCHED)
def drawn_evaluate():
    problem, laplace = language_posterior("full")
    return report(laplace.evaluate(problem.test, unfamiliar=problem.unfamiliar))


# Serving


def last_layer_module(structure, kind):
    problem = mlp(kind)
    return problem, problem.fit(structure, sl.select.LastLayer()).to_module()


def calibrated_last_layer_module(structure, kind):
    problem, laplace = calibrated(kind, structure, last_layer=True)
    return problem, laplace.to_module()


def forward_only_module(name):
    problem, laplace = calibrated(name, "kron")
    return problem, laplace.to_module(backward=False)


def requests(problem, module):
    """The answers for 3 rows and for 40, which a module may compute in different ways."""
    return {str(count): served(module, rows(problem.new, count)) for count in (3, 40)}


@case(EXACT, STRUCTURES, TWO_KINDS)
@case(EXACT, ("kron",), ("bernoulli", "heteroscedastic"))
def closed_form(structure, kind):
    return requests(*last_layer_module(structure, kind))


@case(SEARCHED, STRUCTURES, TWO_KINDS)
def closed_form_calibrated(structure, kind):
    return requests(*calibrated_last_layer_module(structure, kind))


@case(SEARCHED, (*TWO_KINDS, "conv", "heads"))
def forward_only(name):
    return requests(*forward_only_module(name))


@case(EXACT, (*TWO_KINDS, "tagger", "heads"))
def general_module(name):
    problem = problem_named(name)
    return served(problem.fit("full").to_module(), problem.few)


@case(SEARCHED)
def general_module_calibrated():
    problem, laplace = calibrated("classification", "kron")
    return served(laplace.to_module(), problem.few)


def state_keys(module):
    return dict.fromkeys(module.state_dict(), True)


@case(EXACT, STRUCTURES)
def state_dict_keys_closed_form(structure):
    found = {}
    for kind in TWO_KINDS:
        _, module = last_layer_module(structure, kind)
        found[kind] = state_keys(module)
        _, module = calibrated_last_layer_module(structure, kind)
        found[f"calibrated_{kind}"] = state_keys(module)
    return found


@case(EXACT, ("classification", "conv"))
def state_dict_keys_forward_only(name):
    _, module = forward_only_module(name)
    return state_keys(module)


# Files that earlier commits wrote


def loaded_answers(laplace, inputs):
    return {"": laplace.predict(inputs), "module": served(laplace.to_module(), inputs)}


@case(EXACT, ("full", "gram", "diag"))
def kept_v1(structure):
    problem = make_v1.formula_problem()
    laplace = sl.load(KEPT_FOLDER / f"posterior-v1-{structure}.safetensors", problem.model)
    return loaded_answers(laplace, problem.x_new)


@case(EXACT)
def kept_v2_kron():
    model, tokens, _ = make_v2.tied_problem()
    return loaded_answers(sl.load(KEPT_FOLDER / "posterior-v2-kron.safetensors", model), tokens)


@case(EXACT, make_v2_parts.NAMES)
def kept_v2(name):
    model = make_v2_parts.network(name)
    laplace = sl.load(KEPT_FOLDER / f"posterior-v2-{name}.safetensors", model)
    inputs = make_v2_parts.TOKENS if name == "tokens" else make_v2_parts.X_NEW
    return loaded_answers(laplace, inputs)


@case(EXACT, kept.KEPT)
def kept_calibrated(name):
    build, _, _ = kept.KEPT[name]
    problem = build()
    laplace = sl.load(kept.path_of(name), problem.model)
    found = calibration(laplace, problem)
    found["module"] = served(laplace.to_module(), problem.few)
    if name == "kron":
        found["forward_only"] = requests(problem, laplace.to_module(backward=False))
    if name == "vocabulary":
        found["generated"] = generated(laplace, problem)
    return found


@case(EXACT, kept.VERSION_3)
def kept_v3(name):
    problem = kept.VERSION_3[name][0]()
    laplace = sl.load(kept.version_3_path(name), problem.model)
    found = calibration(laplace, problem)
    found["module"] = served(laplace.to_module(0.8, backward=False), problem.few)
    return found


@case(EXACT)
def kept_v3_adapted():
    problem = problems.mlp()
    laplace = sl.load(kept.version_3_path("adapted"), problem.model)
    return {"shares": laplace.shift.class_shares, "probs": laplace.predict(problem.new).probs}
