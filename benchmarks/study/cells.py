"""How the study's figures are written."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.study import online, papers, pretrained, protocol, sentiment, solvable, verifiable
from curri_plugins.base import files


@dataclass(frozen=True)
class Unit:
    name: str
    scale: float
    digits: int

    def value(self, found: float) -> str:
        return f"{self.scale * found:.{self.digits}f}".replace("-", "−")

    def difference(self, found: Sequence | None) -> str:
        """Bold where the interval excludes 0."""
        if found is None:
            return ""
        mean, (low, high) = found
        text = f"{self.scale * mean:+.{self.digits}f} ± {abs(self.scale) * (high - low) / 2:.{self.digits}f}"
        return (f"**{text}**" if low * high > 0 else text).replace("-", "−")


PARTS = {
    "kl": Unit("KL of a response", 1, 2),
    "reward": Unit("reward", 1, 3),
    "cold_reward": Unit("reward at temperature 0.1", 1, 3),
    "vader": Unit("VADER's score", 1, 2),
}


def unit_of(task: str) -> Unit:
    others = protocol.TASKS | papers.TASKS | verifiable.TASKS
    settings = online.TASKS[task].runner.task if task in online.TASKS else others.get(task)
    if task == pretrained.NAME or isinstance(settings, verifiable.Task):
        return Unit("pass rate, %", 100, 1)
    metric = settings.metric
    if metric in (sentiment.Objective, sentiment.ObjectiveAndCold):
        return Unit("reward − β · KL", 1, 3)
    return Unit("gap", -1, 3) if metric is solvable.NegativeGap else Unit("accuracy, %", 100, 1)


def against_control(arm: files.Record) -> Sequence | None:
    return arm["against"].get(arm["control"])


def share_of_gain(summary: files.Record, arm: files.Record) -> str:
    """In percent of what its control gains over the initial model."""
    start = summary["start"]["mean"] if isinstance(summary["start"], dict) else summary["start"]
    control = summary["arms"].get(arm["control"], arm)
    return f"{100 * (arm['mean'] - start) / (control['mean'] - start):.0f}"


def span(values: Sequence[float]) -> str:
    return f"{min(values):.2g} to {max(values):.2g}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
