"""Next-token uncertainty for distilgpt2: fit, calibrate and predict on film reviews' sentences.

Run `python -m experiments.quality.next_token --data FOLDER`. It downloads 350 MB once.
"""

import argparse
import resource
from collections.abc import Callable, Sequence

from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

import subnetlap as sl
from experiments.shared import command, datasets, hub
from experiments.shared.datasets import Inputs
from experiments.shared.tables import table

PROMPTS = ["the film is", "the capital of france is", "zxq vlorp 7% ~"]


def held_out_nll(laplace: sl.Laplace, test: list[Inputs]) -> float:
    """Return the NLL of a token. It takes a batch at a time, as each token needs 600 kB."""
    total = 0.0
    count = 0
    for batch in test:
        targets = int(batch["attention_mask"][:, 1:].sum())
        total += targets * sl.metrics.nll(laplace.predict(batch), batch["input_ids"])
        count += targets
    return total / count


def answers(model: PreTrainedModel, tokeniser: PreTrainedTokenizerBase, laplace: sl.Laplace) -> str:
    """Continue the prompts, and tabulate the uncertainty of each new token."""
    prompt = tokeniser(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    generated = model.generate(**prompt, max_new_tokens=4, pad_token_id=tokeniser.eos_token_id)
    answer = laplace.predict_generated(generated, prompt)
    fields = answer.probs, answer.entropy, answer.mutual_information, answer.novelty
    rows = [
        [text, repr(tokeniser.decode(token)), *(f"{field[row, place]:.3f}" for field in fields)]
        for row, text in enumerate(PROMPTS)
        for place, token in enumerate(answer.classes[row].tolist())
        if token >= 0
    ]
    return table(["prompt", "token", "probability", "entropy", "MI", "novelty"], rows)


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Fit, calibrate or tune, and evaluate, noting the time and memory of each step."""
    tokeniser = hub.tokeniser(hub.GPT2)
    model = AutoModelForCausalLM.from_pretrained(hub.GPT2)
    count = 12 if options.quick else 200
    costs = []

    def batches(part: str) -> list[Inputs]:
        pairs = datasets.sentences(options.data / f"stsa.binary.{part}")[:count]
        return [x for x, _ in hub.text_batches(tokeniser, hub.by_length(tokeniser, pairs), size=8)]

    def step(name: str, function: Callable[..., command.Result], *args: object) -> command.Result:
        result, seconds = command.timed(function, *args)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # as Linux counts
        costs.append([name, f"{seconds:.0f}", f"{peak:.1f}"])
        command.note(f"{name}: {seconds:.0f} CPU seconds, {peak:.1f} GB")
        return result

    train, validation, test = map(batches, ("train", "dev", "test"))
    laplace = step("fit", sl.fit, model, train, "next_token")
    text = []
    if options.tune:
        laplace = step("tune", laplace.tune, validation)
    else:
        laplace = step("calibrate", laplace.calibrate, validation)
        nll = step("predict", held_out_nll, laplace, test)
        text += [f"The NLL of `predict` is {nll:.3f}.", answers(model, tokeniser, laplace)]
    report = step("evaluate", laplace.evaluate, test)
    text.append(f"```text\n{laplace}\n\n{report}\n```")
    text.append(table(["step", "CPU seconds", "peak so far, GB"], costs))
    return "\n\n".join(text), report.plot()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__, command.SENTENCES)
    parser.add_argument("--tune", action="store_true", help="tune the prior, and do not calibrate")
    command.run("next_token", experiment, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
