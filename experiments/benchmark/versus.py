"""Fit and predict for an exact subnet, beside laplace-torch at its best and beside the floor."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from experiments.benchmark import floor, ours, peer
from experiments.benchmark.measure import Measurement, Options, fastest
from experiments.benchmark.peer import Backend, Setting
from experiments.benchmark.processes import ContenderError
from experiments.benchmark.report import OURS, Report, relative_error
from experiments.benchmark.versus_cases import Case

TRIAL_TIMEOUT = 120
UNSEEN = 32  # Inputs on which the Monte Carlo curvature's variance is compared with the exact one.
PEER_NAMES = {
    Backend.LAST_LAYER: "laplace-torch, last-layer mode",
    Backend.OURS: "laplace-torch, SubnetGGN",
}


def row(case: Case, options: Options) -> Report:
    """Measure every contender on this case, and check that they compute the same."""
    return _Row(case.adapted(options), options, Report(case.title)).measure()


@dataclass
class _Row:
    """A report in the making."""

    case: Case
    options: Options
    report: Report

    def measure(self) -> Report:
        """Time the fits and then the predictions, ours first, and return the report."""
        case = self.case
        figures = self.report.figures
        fit = self._our_fit("ggn")
        self.report.add("fit", OURS, fit)
        if case.floor:
            self._add_floor(fit)
        if case.monte_carlo:
            self._add_monte_carlo(fit)
        if not self.options.ours_only:
            peer_ms = self._add_peer(peer.fit, case.peer_fit, fit)
            figures["fit, speed-up over laplace-torch"] = peer_ms / fit.ms
            if case.our_backend:
                setting = Setting(Backend.OURS, self.options.size(ours.BATCH, 4))
                with_ours = self._add_peer(peer.fit, [setting], fit)
                figures["laplace-torch's fit, speed-up from SubnetGGN"] = peer_ms / with_ours
        predict = self.options.run(ours.predict, case.workload, case.predicted)
        self.report.add("predict", OURS, predict)
        if not self.options.ours_only:
            peer_ms = self._add_peer(peer.predict, case.peer_predict, predict)
            figures["predict, speed-up over laplace-torch"] = peer_ms / predict.ms
        return self.report

    def _our_fit(self, curvature: str) -> Measurement:
        unseen = self.options.size(UNSEEN, 2) if self.case.monte_carlo else 0
        return self.options.run(ours.fit, self.case.workload, self.case.fitted, curvature, unseen)

    @cached_property
    def _reference(self) -> ours.Reference:
        workload = replace(self.case.workload, float64=self.case.compare_in_float64)
        return self.options.run(ours.reference, workload, self.case.checked)

    def _add_peer(
        self, task: Callable[..., Measurement], settings: Sequence[Setting], our_result: Measurement
    ) -> float:
        """Check the results, add each mode's fastest, and return the best ms of all."""
        workload = self.case.workload
        shared = self.case.checked, self._reference.prior
        by_name = defaultdict(list)
        for setting in settings:
            try:
                trial = self.options.run(task, workload, setting, *shared, timeout=TRIAL_TIMEOUT)
            except ContenderError as error:
                # A full search meets settings that it does not support; a short list must not.
                if not self.options.exhaustive:
                    raise
                reason = str(error).strip().splitlines()[-1]
                print(f"laplace-torch failed with {setting}: {reason}", file=sys.stderr)
                failure = {"task": task.__name__, "setting": str(setting), "failed": reason}
                self.report.trials.append(failure)
                continue
            if not self.case.compare_in_float64:
                self._check(trial)
            self.report.add_trial(task.__name__, trial)
            by_name[PEER_NAMES.get(setting.backend, "laplace-torch")].append(trial)
        if not by_name:
            raise ContenderError(f"laplace-torch's {task.__name__} failed with every setting")
        for name, trials in by_name.items():
            self.report.add_rival(task.__name__, name, fastest(trials), our_result)
        if self.case.compare_in_float64:
            exact = replace(workload, float64=True)
            self._check(self.options.run(task, exact, settings[0], *shared))
        return min(fastest(trials).ms for trials in by_name.values())

    def _check(self, result: Measurement) -> None:
        for what, value in result.values.items():
            self.report.check_same(what, self._reference.values[what], value)

    def _add_floor(self, fit: Measurement) -> None:
        workload = self.case.workload
        trials = [self.options.run(floor.passes, workload, *choice) for choice in self.case.floor]
        passes = fastest(trials)
        triangle = self.options.run(floor.triangle, self.options.size(workload.size, 50))
        for trial in (*trials, triangle):
            self.report.add_trial("floor", trial)
        total = Measurement(
            seconds=(passes.ms + triangle.ms) * passes.examples / 1000,
            examples=passes.examples,
            peak_mb=passes.peak_mb + triangle.peak_mb,
            setting=f"{passes.setting}; {triangle.setting}",
        )
        self.report.add_rival("fit", "floor", total, fit)
        self.report.figures["fit, time / floor"] = fit.ms / total.ms

    def _add_monte_carlo(self, exact: Measurement) -> None:
        sampled = self._our_fit("mc")
        self.report.add_rival("fit", OURS, sampled, exact)
        error = relative_error(sampled.values["curvature"], exact.values["curvature"])
        errors = (sampled.values["variance"] / exact.values["variance"] - 1).abs()
        self.report.figures |= {
            "mc, speed-up over the exact GGN": exact.ms / sampled.ms,
            "mc, relative error of the curvature (Frobenius)": error,
            "mc, mean relative error of the predictive variance (prior 1)": float(errors.mean()),
            "mc, largest relative error of the predictive variance (prior 1)": float(errors.max()),
        }
