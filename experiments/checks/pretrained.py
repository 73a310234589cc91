"""Fit and predict on two real models from the Hugging Face hub, and check their Jacobians.

Run `python -m experiments.checks.pretrained`. It downloads about 300 MB once, and exits with an
error if a Jacobian entry differs from plain autograd's. The few examples exercise the models; they
are far too few for a useful posterior.
"""

import argparse
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

import subnetlap as sl
from experiments.shared import hub, models
from experiments.shared.datasets import Batches, Inputs

CHECKED_OUTPUTS = 5  # of each example
TOLERANCE = 1e-3  # of a tensor's largest entry; float32 rounding through a deep net is near 1e-5

REVIEWS = {
    "A warm, funny film that earns every one of its tears.": 1,
    "The best thing this director has made.": 1,
    "Sharp writing and a wonderful cast.": 1,
    "I left the cinema grinning.": 1,
    "Two hours that I will never get back.": 0,
    "The plot limps from one tired joke to the next.": 0,
    "Dull.": 0,
    "Even the actors look bored by the script.": 0,
}
QUERIES = ["An absolute delight.", "The train leaves at half past nine.", "Not quite as bad."]


def check_jacobian(model: nn.Module, subnet: sl.Subnet, x: Inputs) -> None:
    """Compare all the subnet's columns, for the largest outputs of each example, with autograd."""
    jacobian, f = sl.jacobian(model, subnet, x)
    ours = []
    wanted = []
    for row, outputs in enumerate(f.topk(min(CHECKED_OUTPUTS, f.shape[1])).indices):
        one = slice(row, row + 1)
        example = {key: x[key][one] for key in x} if isinstance(x, Mapping) else x[one]
        logits = models.call(model, example)
        for output in outputs:
            slopes = torch.autograd.grad(logits[0, output], model.parameters(), retain_graph=True)
            wanted.append(torch.cat([slope.flatten() for slope in slopes])[subnet.indices])
            ours.append(jacobian[row, output])
    truth = torch.stack(wanted)
    gaps = (torch.stack(ours) - truth).abs()
    counts = list(subnet.counts.values())
    floor = 1e-3 * truth.abs().max()  # some gradients, as of attention's key bias, are only noise
    by_tensor = zip(gaps.split(counts, dim=1), truth.split(counts, dim=1), strict=True)
    errors = torch.stack([gap.max() / part.abs().max().clamp(min=floor) for gap, part in by_tensor])
    if not errors.max() <= TOLERANCE:
        name = list(subnet.counts)[int(errors.argmax())]
        raise SystemExit(f"FAILED: the Jacobian of {name} is off by {errors.max():.1e}.")
    print(f"  {truth.numel():,} Jacobian entries match autograd, to {errors.max():.1e} at worst")


def fitted(model: nn.Module, batches: Batches, quick: bool, **options: str) -> sl.Laplace:
    """Fit weights from every layer, and print which engines took them."""
    start = time.perf_counter()
    selector = sl.select.LayerWise(50 if quick else 2000)
    laplace = sl.fit(model, batches, "classification", selector, **options)
    print(f"  {laplace} in {time.perf_counter() - start:.1f} s")
    plan = laplace.plan
    for engine, count in Counter(plan.engines.values()).most_common():
        name = next(name for name, chosen in plan.engines.items() if chosen == engine)
        print(f"  {engine}: {count} tensors, such as {name} ({plan.reasons[name]})")
    return laplace


def report(what: str, label: str, prob: Tensor, information: Tensor) -> None:
    """Print one prediction, or exit if it is not a valid one."""
    if not (0 < prob <= 1 and information.isfinite()):
        raise SystemExit(f"FAILED: the prediction for {what} is not a probability.")
    print(f"  {what}: {label} at {prob:.3f}, mutual information {information:.1e}")


def text(quick: bool) -> None:
    """Check DistilBERT on a few reviews."""
    from transformers import AutoModelForSequenceClassification

    print(hub.DISTILBERT)
    tokenise = hub.tokeniser(hub.DISTILBERT)
    model = AutoModelForSequenceClassification.from_pretrained(hub.DISTILBERT).eval()
    laplace = fitted(model, hub.text_batches(tokenise, list(REVIEWS.items()), len(REVIEWS)), quick)
    x = tokenise(QUERIES, padding=True, return_tensors="pt")
    prediction = laplace.predict(x)
    for row, (prob, label) in enumerate(zip(*prediction.probs.max(dim=1), strict=True)):
        name = model.config.id2label[int(label)]
        report(repr(QUERIES[row]), name, prob, prediction.mutual_information[row])
    check_jacobian(model, laplace.subnet, x)


def images(quick: bool) -> None:
    """Check ResNet-18 on crops of two photos."""
    import timm
    from sklearn.datasets import load_sample_image
    from torchvision.transforms.functional import five_crop, normalize, resize

    print(hub.RESNET18)
    model = timm.create_model(f"hf_hub:{hub.RESNET18}", pretrained=True).eval()
    names = ["china.jpg", "flower.jpg"]
    settings = model.pretrained_cfg
    size = [32, 32] if quick else [224, 224]
    photos = torch.stack([torch.tensor(load_sample_image(name)) for name in names])
    photos = normalize(photos.permute(0, 3, 1, 2) / 255, settings["mean"], settings["std"])
    crops = torch.cat(five_crop(photos, size))
    with torch.no_grad():
        labels = model(crops).argmax(dim=1)  # the GGN does not depend on them
    laplace = fitted(model, [(crops, labels)], quick, curvature="mc")
    top = laplace.predict(resize(photos, size), top_k=5)
    for row, name in enumerate(names):
        label = timm.data.ImageNetInfo().index_to_description(int(top.classes[row, 0]))
        report(name, label, top.probs[row, 0], top.mutual_information[row])
    # The whole Jacobian takes a backward pass for each of 1,000 classes, so use small images.
    check_jacobian(model, laplace.subnet, resize(photos, [64, 64]))


def main(arguments: Sequence[str] | None = None) -> None:
    runs = {"text": text, "images": images}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=runs)
    parser.add_argument("--quick", action="store_true", help="few weights and small images")
    options = parser.parse_args(arguments)
    for name, run in runs.items():
        if options.only in (None, name):
            run(options.quick)


if __name__ == "__main__":
    main()
