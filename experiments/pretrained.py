"""Fit and predict on two real models from the Hugging Face hub, and check their Jacobians.

Run `python -m experiments.pretrained`. It downloads about 300 MB once, and exits with an error if
a Jacobian entry differs from plain autograd's. The few examples exercise the models; they are far
too few for a useful posterior.
"""

import argparse
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import subnetlap as sl

TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
IMAGE_MODEL = "timm/resnet18.a1_in1k"
SIZE = 2000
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


def check_jacobian(model: nn.Module, subnet: sl.Subnet, x: Any) -> None:
    """Compare all the subnet's columns, for the largest outputs of each example, with autograd."""
    jacobian, f = sl.jacobian(model, subnet, x)
    found, wanted = [], []
    for row, outputs in enumerate(f.topk(min(CHECKED_OUTPUTS, f.shape[1])).indices):
        one = slice(row, row + 1)
        if isinstance(x, Mapping):
            logits = model(**{key: value[one] for key, value in x.items()}).logits
        else:
            logits = model(x[one])
        for output in outputs:
            slopes = torch.autograd.grad(logits[0, output], model.parameters(), retain_graph=True)
            wanted.append(torch.cat([slope.flatten() for slope in slopes])[subnet.indices])
            found.append(jacobian[row, output])
    truth = torch.stack(wanted)
    gaps, counts = (torch.stack(found) - truth).abs(), list(subnet.counts.values())
    floor = 1e-3 * truth.abs().max()  # some gradients, as of attention's key bias, are only noise
    errors = torch.stack(
        [
            gap.max() / part.abs().max().clamp(min=floor)
            for gap, part in zip(gaps.split(counts, 1), truth.split(counts, 1), strict=True)
        ]
    )
    if not errors.max() <= TOLERANCE:
        name = list(subnet.counts)[int(errors.argmax())]
        raise SystemExit(f"FAILED: the Jacobian of {name} is off by {errors.max():.1e}.")
    print(f"  {truth.numel():,} Jacobian entries match autograd, to {errors.max():.1e} at worst")


def fitted(model: nn.Module, batches: list[Any], **options: Any) -> sl.Laplace:
    start = time.perf_counter()
    laplace = sl.fit(model, batches, "classification", sl.select.LayerWise(SIZE), **options)
    print(f"  {laplace} in {time.perf_counter() - start:.1f} s")
    plan = laplace.plan
    for engine, count in Counter(plan.engines.values()).most_common():
        name = next(name for name, chosen in plan.engines.items() if chosen == engine)
        print(f"  {engine}: {count} tensors, such as {name} ({plan.reasons[name]})")
    return laplace


def report(what: str, label: str, prob: Tensor, information: Tensor) -> None:
    if not (0 < prob <= 1 and information.isfinite()):
        raise SystemExit(f"FAILED: the prediction for {what} is not a probability.")
    print(f"  {what}: {label} at {prob:.3f}, mutual information {information:.1e}")


def text() -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    print(TEXT_MODEL)
    tokenise = AutoTokenizer.from_pretrained(TEXT_MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL).eval()
    batch = tokenise(list(REVIEWS), padding=True, return_tensors="pt")
    laplace = fitted(model, [{**batch, "labels": torch.tensor(list(REVIEWS.values()))}])
    x = tokenise(QUERIES, padding=True, return_tensors="pt")
    prediction = laplace.predict(x)
    for row, (prob, label) in enumerate(zip(*prediction.probs.max(dim=1), strict=True)):
        name = model.config.id2label[int(label)]
        report(repr(QUERIES[row]), name, prob, prediction.mutual_information[row])
    check_jacobian(model, laplace.subnet, x)


def images() -> None:
    import timm
    from sklearn.datasets import load_sample_image
    from torchvision.transforms.functional import five_crop, normalize, resize

    print(IMAGE_MODEL)
    model = timm.create_model(f"hf_hub:{IMAGE_MODEL}", pretrained=True).eval()
    names, settings = ["china.jpg", "flower.jpg"], model.pretrained_cfg
    photos = torch.stack([torch.tensor(load_sample_image(name)) for name in names])
    photos = normalize(photos.permute(0, 3, 1, 2) / 255, settings["mean"], settings["std"])
    crops = torch.cat(five_crop(photos, [224, 224]))
    with torch.no_grad():
        labels = model(crops).argmax(dim=1)  # the GGN does not depend on them
    laplace = fitted(model, [(crops, labels)], curvature="mc")
    top = laplace.predict(resize(photos, [224, 224]), top_k=5)
    for row, name in enumerate(names):
        label = timm.data.ImageNetInfo().index_to_description(int(top.classes[row, 0]))
        report(name, label, top.probs[row, 0], top.mutual_information[row])
    # The whole Jacobian takes a backward pass for each of 1,000 classes, so use small images.
    check_jacobian(model, laplace.subnet, resize(photos, [64, 64]))


def main() -> None:
    runs = {"text": text, "images": images}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=runs)
    only = parser.parse_args().only
    for name in [only] if only else runs:
        runs[name]()


if __name__ == "__main__":
    main()
