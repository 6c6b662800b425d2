"""Fits scaling laws to runs of several sizes: the loss against the compute, and against parameters and tokens."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlm.monitor.report.runs import RunLog

FEWEST_SIZES = 3
FEWEST_FOR_A_FLOOR = 5  # with fewer runs it would leave no residual worth reading
FEWEST_FOR_A_JOINT_FIT = 7  # it has five unknowns
EXPONENTS = (0.02, 1.5)  # the range that a joint fit searches


class Point(NamedTuple):
    name: str
    parameters: float
    tokens: float
    compute: float
    loss: float


class Fit(NamedTuple):
    """loss = floor + scale x compute ^ -exponent"""

    metric: str
    points: Sequence[Point]
    floor: float
    scale: float
    exponent: float

    def at(self, compute: np.ndarray) -> np.ndarray:
        return self.floor + self.scale * compute**-self.exponent

    @property
    def residuals(self) -> np.ndarray:
        return column(self.points, "loss") - self.at(column(self.points, "compute"))

    def formula(self) -> str:
        floor = f"{self.floor:.3f} + " if self.floor else ""
        return f"{self.metric} = {floor}{self.scale:.4g} x FLOPs^{-self.exponent:.4f}"


class JointFit(NamedTuple):
    """loss = floor + a x parameters ^ -alpha + b x tokens ^ -beta, the form of Chinchilla's law"""

    metric: str
    points: Sequence[Point]
    floor: float
    a: float
    alpha: float
    b: float
    beta: float

    def at(self, parameters: np.ndarray, tokens: np.ndarray | float) -> np.ndarray:
        return self.floor + self.a * parameters**-self.alpha + self.b * tokens**-self.beta

    @property
    def residuals(self) -> np.ndarray:
        return column(self.points, "loss") - self.at(column(self.points, "parameters"), column(self.points, "tokens"))

    def formula(self) -> str:
        return (
            f"{self.metric} = {self.floor:.3f} + {self.a:.4g} x parameters^{-self.alpha:.4f} + {self.b:.4g} x "
            f"tokens^{-self.beta:.4f}, so the best size grows as FLOPs^{self.beta / (self.alpha + self.beta):.2f}"
        )


class Laws(NamedTuple):
    compute: Fit | None = None
    joint: JointFit | None = None

    def formulas(self) -> list[str]:
        return [
            f"{fit.formula()} ({len(fit.points)} runs, largest residual {np.abs(fit.residuals).max():.2g})."
            for fit in self
            if fit
        ]

    def as_json(self) -> dict[str, Any]:
        def numbers(fit: Fit | JointFit) -> dict[str, float]:
            return {name: x for name, x in fit._asdict().items() if name not in ("metric", "points")}

        return {name: fit and numbers(fit) for name, fit in self._asdict().items()}


def column(points: Sequence[Point], name: str) -> np.ndarray:
    return np.array([getattr(point, name) for point in points], float)


def count_sizes(points: Sequence[Point]) -> int:
    return len({point.parameters for point in points})


def best_points(runs: Sequence[RunLog], metric: str) -> list[Point]:
    """Of the runs with one size and one amount of data, as at several rates, only the best counts."""
    best: dict[tuple[float, float], Point] = {}
    for run in runs:
        parameters = run.record.get("parameters", 0)
        tokens = run.last("tokens") or 0
        point = Point(
            run.name, parameters, tokens, tokens * run.record.get("flops_per_token", 0), run.last(metric) or 0
        )
        if min(point[1:]) > 0 and point.loss <= best.get((parameters, tokens), point).loss:
            best[parameters, tokens] = point
    return list(best.values())


def frontier(points: Sequence[Point]) -> list[Point]:
    """Those that no cheaper run beats."""
    return [x for x in points if not any(other.compute <= x.compute and other.loss < x.loss for other in points)]


def fit_compute(metric: str, points: Sequence[Point]) -> Fit | None:
    if len(points) > count_sizes(points) and count_sizes(frontier(points)) >= FEWEST_SIZES:
        points = frontier(points)  # a size that was trained on several amounts of data is best at only some
    compute = column(points, "compute")
    losses = column(points, "loss")
    if min(count_sizes(points), len(set(compute))) < FEWEST_SIZES:
        return None

    def above(floor: float) -> Fit:
        slope, intercept = np.polyfit(np.log(compute), np.log(losses - floor), 1)
        return Fit(metric, points, float(floor), float(np.exp(np.clip(intercept, -700, 700))), float(-slope))

    floors = np.linspace(0, 0.99 * losses.min(), 400) if len(points) >= FEWEST_FOR_A_FLOOR else [0.0]
    return min(map(above, floors), key=lambda fit: np.square(fit.residuals).sum())


def fit_joint(metric: str, points: Sequence[Point]) -> JointFit | None:
    """By least squares. Given the exponents the rest is linear, so only they are searched for, on ever finer grids.

    It needs some size at several amounts of data: along one ladder the two terms cannot be told apart.
    """
    parameters = column(points, "parameters")
    tokens = column(points, "tokens")
    losses = column(points, "loss")
    if len(points) < max(FEWEST_FOR_A_JOINT_FIT, count_sizes(points) + 2):
        return None
    if min(count_sizes(points), len(set(tokens))) < FEWEST_SIZES:
        return None

    def with_exponents(alpha: float, beta: float) -> JointFit:
        terms = np.stack([losses**0, parameters**-alpha, tokens**-beta], axis=1)
        norms = terms.max(axis=0)
        floor, a, b = np.linalg.lstsq(terms / norms, losses)[0] / norms
        if floor < 0:
            floor = 0.0
            a, b = np.linalg.lstsq(terms[:, 1:] / norms[1:], losses)[0] / norms[1:]
        return JointFit(metric, points, *map(float, (floor, a, alpha, b, beta)))

    alpha = beta = float(np.mean(EXPONENTS))
    for radius in np.ptp(EXPONENTS) / 2 * 0.4 ** np.arange(8):
        near = (np.clip(x + np.linspace(-radius, radius, 13), *EXPONENTS) for x in (alpha, beta))
        fits = itertools.starmap(with_exponents, itertools.product(*near))
        best = min(fits, key=lambda fit: np.square(fit.residuals).sum())
        alpha = best.alpha
        beta = best.beta
    return best if best.a > 0 and best.b > 0 else None  # or more of one of them does harm, and the form is wrong


def fit_laws(runs: Sequence[RunLog], metric: str | None = None) -> Laws:
    """To each run's last loss, for three or more sizes."""
    metric = metric or ("eval_loss" if all(run.last("eval_loss") for run in runs) else "loss")
    points = best_points(runs, metric)
    return Laws(fit_compute(metric, points), fit_joint(metric, points))
