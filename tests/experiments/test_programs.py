"""Every program in experiments/ runs with `--quick`, and its output says what it should."""

import importlib
import json
import math
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed

import experiments
import subnetlap as sl
from experiments.benchmark.__main__ import ROWS
from experiments.benchmark.report import TOLERANCE
from experiments.checks import gpu
from experiments.quality import adapt, fashion, shift, shift_methods, shift_tasks, variance
from experiments.shared import datasets, models, training

TESTED = set()


def runs(*names):
    """Gives a test the fixture `program`, for each of these modules under experiments/."""
    TESTED.update(names)
    return pytest.mark.parametrize("program", names, indirect=True)


def test_no_program_is_left_out():
    root = Path(experiments.__file__).parent
    programs = {
        ".".join(path.relative_to(root).with_suffix("").parts)
        for path in root.rglob("*.py")
        if re.search("^(def main|if __name__)", path.read_text("utf-8"), re.MULTILINE)
    }
    assert programs == TESTED


def test_the_manual_names_only_programs_that_exist():
    root = Path(experiments.__file__).parents[1]
    pages = [root / "README.md", root / "Makefile", *(root / "docs").rglob("*.md")]
    text = " ".join(page.read_text("utf-8") for page in pages)
    named = set(re.findall(r"-m experiments\.([\w.]*\w)", text))
    assert named == {name.removesuffix(".__main__") for name in TESTED}


@pytest.fixture
def program(request, capsys, offline, cheap_figures):
    """A function that runs the program with `--quick` and its arguments, and returns its output."""
    main, calls = importlib.import_module(f"experiments.{request.param}").main, []

    def run(*arguments):
        calls.append(arguments)
        with torch.random.fork_rng([]):
            main(["--quick", *map(str, arguments)])
        return capsys.readouterr().out

    yield run
    assert calls, "the test never ran its program"


@pytest.fixture
def text_of(program, data, tmp_path):
    """Runs a program that reads `--data`, and returns the text that it saves beside its figure."""

    def run(*arguments):
        program("--data", data, "--out", tmp_path, *arguments)
        (path,) = tmp_path.glob("*-quick.md")
        assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        text = path.read_text("utf-8")
        assert not re.search(r"\b(nan|inf)\b", text)
        return text

    return run


def rows_of(text):
    """The first number in each cell of each table row, by the row's name. Later rows win."""
    lines = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")]
    numbers = [[re.match(r" (-?\d+\.?\d*)", c.replace(",", "")) for c in line] for line in lines]
    return {
        line[0].strip(): [float(each[1]) if each else None for each in found[1:]]
        for line, found in zip(lines, numbers, strict=True)
    }


def number_after(words, text):
    return float(re.search(words + r"\s*(-?\d[\d.]*\d)", text)[1])


@runs("demo")
def test_the_demo_beats_one_temperature_under_rotation(program, tmp_path):
    printed = program("--out", tmp_path)
    assert "Engine: layerwise\n" in printed and "Fitted 330 of 21,546" in printed
    rows = [line.split() for line in printed.splitlines() if line.startswith("rotated 60°")]
    _, scaled, calibrated = ((row[-3], float(row[-2])) for row in rows)
    assert calibrated[0] == scaled[0]
    assert calibrated[1] < 0.8 * scaled[1]
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@runs("benchmark.__main__")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("row", ROWS)
def test_a_row_of_the_benchmark(program, row, tmp_path):
    printed = program("--in-process", "--rows", row, "--out", tmp_path)
    record = json.loads((tmp_path / f"benchmark-{row}.json").read_text("utf-8"))
    assert f"## {record['title']}" in printed
    assert len(record["lines"]) > 1
    for line in record["lines"]:
        assert 0 < line["ms per example"] < math.inf
        assert f"| {line['task']} | {line['contender']} | {line['setting']} |" in printed
    differences = [value for name, value in record["figures"].items() if "difference" in name]
    has_no_peer = row in ("greedy", "gram", "large", "memory", "resnet50", "scaling")
    if row == "choose":
        assert sum("choose / predict" in line for line in record["lines"]) == 5
    elif has_no_peer or "not installed" in record["title"]:
        assert any("fit" in line["task"] for line in record["lines"])
    else:
        assert max(differences) < TOLERANCE / 10


@runs("benchmark.__main__")
def test_the_benchmark_fails_where_results_differ(program, tmp_path, monkeypatch):
    gramian = sl.gramian
    monkeypatch.setattr(sl, "gramian", lambda *args, **kwargs: 1.01 * gramian(*args, **kwargs))
    with pytest.raises(SystemExit, match="Failed rows: gramian$"):
        program("--in-process", "--rows", "gramian", "gram", "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["benchmark-gram.json"]


@runs("benchmark.__main__")
def test_the_benchmark_divides_by_a_baseline(program, tmp_path):
    run = partial(program, "--in-process", "--ours-only", "--rows", "gram", "--out")
    run(tmp_path / "old")
    run(tmp_path / "new", "--baseline", tmp_path / "old")
    old, new = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("*/*"))[::-1])
    for before, after in zip(old["lines"], new["lines"], strict=True):
        assert after["time / baseline"] == pytest.approx(after["seconds"] / before["seconds"])
    for baseline in "new", "nowhere":
        with pytest.raises(SystemExit):
            run(tmp_path / "new", "--baseline", tmp_path / baseline)


@runs("benchmark.whole_layers")
def test_whole_layers(program, data):
    printed = program("--in-process", "--sentences", data / "stsa.binary.train")
    _, distilbert, resnet, lora = printed.split("## ")
    assert "8 examples" in distilbert and "2 examples" in resnet
    assert number_after(r"fit \S+ s \(", distilbert) > 1  # forward passes
    few, many = (int(size.replace(",", "")) for size in re.findall(r"(\S+) bytes", lora))
    assert f"{8 * (4 + 12) + 2 * 4} weights" in lora  # the adapter and the new last layer
    assert few < many  # so small a posterior keeps a row for each example


@runs("checks.architectures")
def test_the_sweep_tells_the_outcomes_apart_and_resumes(program, tmp_path, monkeypatch):
    def sweep(*arguments):
        program(*arguments, "--out", tmp_path)
        results = json.loads((tmp_path / "architectures.json").read_text())
        return {name: result["outcome"] for name, result in results.items()}

    names = "timm/test_vit_relpos", "transformers/t5", "transformers/mixtral"
    outcomes = dict(zip(names, ["wholly layer-wise", "wholly layer-wise", "partly"], strict=True))
    assert sweep() == outcomes
    spoil_jacobians(monkeypatch)
    assert sweep() == outcomes
    with pytest.raises(SystemExit, match="Wrong or failed: timm/test_vit_relpos"):
        sweep(names[0], "--again")


def spoil_jacobians(monkeypatch):
    def jacobian(*arguments, right=sl.jacobian):
        J, f = right(*arguments)
        J[..., 0] = J[..., 0].flip(0)  # one weight's column, credited to the wrong examples
        return J, f

    monkeypatch.setattr(sl, "jacobian", jacobian)


@runs("checks.pretrained")
def test_pretrained_models_are_checked_against_autograd(program, monkeypatch):
    checked = re.findall(r"(\d+) Jacobian entries match", program())
    assert checked == [str(3 * 2 * 50), str(2 * 5 * 50)]  # examples, outputs and weights
    spoil_jacobians(monkeypatch)
    with pytest.raises(SystemExit, match="FAILED: the Jacobian of 0.weight"):
        program("--only", "images")


@runs("checks.distributed")
def test_distributed_as_its_only_rank(program, monkeypatch):
    """Several ranks take seconds to start, and tests/devices/ has them."""
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    join = partial(distributed.init_process_group, store=distributed.HashStore(), rank=0)
    monkeypatch.setattr(distributed, "init_process_group", partial(join, world_size=1))
    printed = program()
    assert "1 ranks on gloo" in printed and "10 weights, 21 examples" in printed
    assert float(printed.split()[-1]) < 1e-5
    assert not distributed.is_initialized()


RECORD = """<testsuite>
<testcase classname="tests.devices.test_devices" name="a"/>
<testcase classname="tests.devices.test_devices" name="b"><failure/></testcase>
<testcase classname="" name="tests.tuning.test_tuning"><skipped/></testcase>
</testsuite>"""


@runs("checks.gpu")
def test_the_gpu_check_reports_each_kind_of_outcome(program, tmp_path, monkeypatch):
    """A second pytest would take seconds to start, and .ci/run has the real one."""

    def run_pytest(_options, record):
        record.write_text(RECORD)
        return 1

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # which puts it back afterwards
    monkeypatch.setattr(gpu, "run_pytest", run_pytest)
    monkeypatch.setattr(gpu, "MAIN_ROWS", ("gram", "large"))
    monkeypatch.setitem(gpu.SLOW_IMPORTS, "absent.models", {"large"})
    with pytest.raises(SystemExit, match=r"Failed: tests \(devices\), tests \(all\)$"):
        program("--device", "cpu", "--out", tmp_path)
    text = (tmp_path / "gpu-check.md").read_text("utf-8")
    assert "| tests | devices | **FAILED**: 1 failed, 1 passed |" in text
    assert "| tests | tuning | 1 skipped |" in text
    assert "| large | all | skipped: needs absent |" in text
    assert number_after(r"fit, subnetlap \| ran \|", text) > 0


@runs("quality.snelson")
def test_snelson(text_of):
    rows = rows_of(text_of())
    for name in "Greedy", "last layer", "LargestVariance":
        assert all(0 <= rows[name][column] <= rows["full"][column] for column in (1, 2, 3))
    assert rows_of(text_of()) == rows  # now from the cache


@runs("quality.uci")
def test_uci_reports_in_the_targets_own_units(text_of):
    plain, default, *_, rmse, _ = rows_of(text_of())["yacht"]
    assert 25 < rmse < 200
    at_best_noise = -math.log(2 * math.pi * math.e * rmse**2) / 2
    assert plain == pytest.approx(at_best_noise, abs=1)
    assert default == pytest.approx(at_best_noise, abs=1)


def trained_properly(monkeypatch, known, epochs):
    """Quick mode takes one step, after which no method could be told from guessing."""
    train, networks = training.classifier, []

    def classifier(build, _examples, _epochs, seed, folder):
        networks.append(train(build, known, epochs, seed, folder))
        return networks[-1]

    monkeypatch.setattr(training, "classifier", classifier)
    monkeypatch.setattr(training, "BATCH", 15)
    return networks


@runs("quality.fashion")
def test_fashion(text_of, data, monkeypatch):
    known, test = datasets.fashion_mnist(data)
    networks = trained_properly(monkeypatch, known, 10)
    monkeypatch.setattr(fashion, "ANGLES", (0, 90))
    rows = rows_of(text_of())
    x, y = test.rows(slice(4))
    with torch.no_grad():
        right = torch.stack([network(x).softmax(dim=1)[range(4), y] for network, _ in networks])
    assert rows[fashion.PLAIN][1] == pytest.approx(-right[0].log().mean().item(), abs=1e-3)
    assert rows["Ensemble of 5"][1] == pytest.approx(-right.mean(0).log().mean().item(), abs=1e-3)
    others = "Temperature scaling", "laplace-torch default", "laplace-torch subnetwork"
    for name in fashion.PLAIN, fashion.DEFAULT, "LastLayer", *others:
        accuracy, clean_nll, _, rotated_nll, *_ = rows[name]
        assert accuracy == 1
        assert clean_nll < 0.1 < 1 < rotated_nll  # guessing has log 10 = 2.3 on both


def columns_of(text):
    """Each table's only column, by the row's name."""
    return [
        {name: float(value) for name, value in re.findall(r"\| (.+) \| ([\d.]+) \|", block)}
        for block in text.split("\n\n")
    ]


@runs("quality.shift")
def test_shift(text_of, data, monkeypatch):
    known, test = datasets.fashion_mnist(data)
    networks = trained_properly(monkeypatch, known, 4)
    monkeypatch.setattr(shift_tasks, "CORRUPTIONS", {})  # the pretrained networks' test has them
    monkeypatch.setattr(shift_tasks, "MILD_SHIFTS", {})
    accuracy, clean, shifted, worst, _, far, *_ = columns_of(text_of("--networks", "conv"))
    ours, plain, scaled = shift_methods.OURS, shift_methods.PLAIN, shift_methods.SCALED
    expected = torch.nn.functional.cross_entropy(networks[0][0](test.x), test.y).item()
    assert clean[plain] == pytest.approx(expected, abs=1e-3)
    assert accuracy[ours] == accuracy[plain] > 0.7
    assert worst[scaled] == 1 and worst[ours] >= shifted[ours] / shifted[scaled]
    for method in ours, shift_methods.NO_VARIANCE, shift_methods.ONE_PASS:
        assert shifted[method] < shifted[scaled]
        assert far[method] > 0.9


@runs("quality.adapt")
@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
def test_adapt(text_of, data, monkeypatch):
    trained_properly(monkeypatch, datasets.fashion_mnist(data)[0], 4)
    rows = rows_of(text_of("--networks", "conv"))
    assert len(rows) > 10 and rows[adapt.TRUE_SHARES][0] < 1
    assert rows[adapt.BOTH][0] < 1.1


@runs("guides.deployed")
@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
def test_the_guide_to_a_deployed_classifier(text_of):
    text = text_of()
    assert 50 <= number_after("alarm at", text) < 100  # among the tilted images
    assert "as in calibration" in text and "no alarm" in text


def test_a_network_of_fewer_classes_meets_the_others_as_new(data, tmp_path):
    options = shift.parse("", ["--quick", f"--data={data}", f"--out={tmp_path}"])
    (task,) = shift_tasks.tasks(shift_tasks.FEWER_CLASSES, options, ensemble=0)
    known = datasets.labels(task.train + task.validation + task.clean)
    assert known.max() < datasets.labels(task.new_classes).min()


@pytest.mark.parametrize(("network", "shifts"), [("ResNet-20", 16), ("DistilBERT", 1)])
def test_the_pretrained_networks_under_shift_take_their_data(network, shifts, data, offline):
    torch.save(models.resnet20().state_dict(), data / "cifar10_resnet20.pt")
    folders = [f"--{name}={data}" for name in ("data", "cifar", "sentences")]
    (task,) = shift_tasks.tasks(network, shift.parse("", ["--quick", *folders]), ensemble=0)
    assert len(task.shifted) == shifts
    for batches in task.clean, task.far, *task.shifted.values():
        shape = len(datasets.labels(batches)), task.last_layer.out_features
        assert models.outputs(task.model, batches).shape == shape


@runs("quality.variance")
def test_variance(text_of):
    rows = rows_of(text_of())
    assert 0 < rows[variance.DEFAULT][0] < rows[variance.DEFAULT][1] < 1
    assert min(rows["default / best of laplace-torch"]) >= 1
    assert rows["tiny MLP, Fashion-MNIST"][1] < 0.02


@runs("quality.selection_time")
def test_selection_time(text_of):
    assert rows_of(text_of())["conv net"][:2] == [5206, 5]


@runs("quality.next_token")
@pytest.mark.filterwarnings("ignore:.*edge of the range")
def test_next_token_scores_a_batch_at_a_time_as_the_report_does(text_of):
    text = text_of()
    reported = number_after("NLL", text)
    assert number_after("`predict` is", text) == pytest.approx(reported, abs=0.01)


@runs("guides.laplace_lora")
def test_laplace_lora_takes_all_of_the_adapter(text_of):
    assert f"classification, {8 * (4 + 12)} weights, 24 examples, kron" in text_of()


@runs("guides.tabular")
def test_the_tabular_guide(text_of):
    text = text_of()
    assert float(re.search(r"conformal coverage +(\S+)", text)[1]) == pytest.approx(0.9, abs=0.08)
    *_, low, high, p = np.loadtxt(text.splitlines()[-8:-2]).T
    assert (high - low)[2:].min() > (high - low)[:2].max() and p[2:].max() < 0.05


@runs("guides.images")
def test_the_images_guide(text_of):
    text = text_of()
    assert number_after("accuracy", text) == 1
    assert number_after("unfamiliar AUROC", text) > 0.9
    assert 0.7 < number_after("photos", text) <= 1  # classes in a set; some sets are empty


@runs("guides.tagging")
@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
def test_the_tagging_guide(text_of):
    text = text_of()
    assert number_after("by_class=True:", text) >= 70  # percent of some thirty entities
    assert text.count("review") == 4  # a random tagger earns no trust


@runs("guides.downloaded")
def test_the_guide_to_a_downloaded_model(text_of):
    assert number_after(r"NLL\D*?", text_of()) < 0.8  # guessing has log 2 = 0.69


@runs("quality.monitor")
def test_the_monitor(program):
    rows = rows_of(program())
    assert rows["1,000"][3] < rows["1,000"][1] < 300  # a plainer shift is noticed sooner


@runs("quality.attribution")
def test_attribution(text_of):
    rows = rows_of(text_of())
    assert rows["kron"][0] > max(0.2, rows["diag"][0])
    assert 0.75 < rows["leave_one_out's own, on the targets left out"][0] <= 1


@runs("guides.wrong_labels")
def test_the_guide_to_wrong_labels(text_of):
    found, wrong = map(int, re.search(r"influence finds (\d+) of (\d+)", text_of()).groups())
    assert found > wrong / 2


@runs("guides.second_task")
def test_the_guide_to_a_second_task(text_of):
    lines = re.findall(r"(.+?) +upright (\S+)%, sideways (\S+)%", text_of())
    accuracies = {name: np.array(pair, dtype=float) for name, *pair in lines}
    moved = {name: abs(each - accuracies["first task alone"]) for name, each in accuracies.items()}
    assert moved["kron at 0.01"].sum() < moved["no penalty"].sum()


@runs("quality.active")
@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
def test_active_learning_is_compared_with_its_rivals(text_of):
    reach, images = map(rows_of, text_of().split("\n\n"))
    for table, baseline in (reach, "random"), (images, "margin"):
        *_, last, worst, difference, _ = table["choose"]
        assert last == worst  # of the one seed
        assert difference == pytest.approx(last - table[baseline][2], abs=2e-3)
    assert reach["choose"][:3] != reach["random"][:3]


@runs("guides.active_learning")
@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
def test_the_guide_to_active_learning(text_of):
    text = text_of()
    assert "RMSE with 32 labels" in text
    assert number_after("aimed picks:", text) > 0.5  # the pool's is 0


@runs("guides.optimisation")
@pytest.mark.filterwarnings("ignore")
def test_the_optimisation_guide_improves_on_its_first_points(program, tmp_path):
    printed = program("--out", tmp_path)
    assert number_after("all 14:", printed) > number_after("first 12:", printed)


@runs("quality.optimisation")
@pytest.mark.filterwarnings("ignore")
def test_optimisation_stays_below_the_true_maxima(program, tmp_path):
    rows = rows_of(program("--out", tmp_path))
    for method in "subnetlap", "GP", "random":
        assert 0 < rows[f"Hartmann-6, {method}"][1] < 3.33
        assert rows[f"Levy-4, {method}"][1] < 0


@runs("guides.text")
def test_the_text_guide(text_of):
    text = text_of()
    answers = np.array(re.findall(r"positive (\S+) -> (\S+),", text), dtype=float)
    plain, calibrated = np.abs(answers - 0.5).T
    assert (
        len(answers) == 3 and (calibrated < plain).all()
    )  # the labels are independent of the text


@pytest.mark.parametrize(
    "program",
    [f"quality.{name}" for name in ("snelson", "uci", "fashion", "shift", "variance")],
    indirect=True,
)
def test_a_missing_file_is_named(program, tmp_path):
    with pytest.raises(SystemExit, match="Cannot read .*nowhere.*--data"):
        program("--data", tmp_path / "nowhere", "--out", tmp_path)
