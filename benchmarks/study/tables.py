"""The results as Markdown. A difference is in bold if its interval excludes 0."""

import functools
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

from benchmarks.study.analysis import Seeds, gain_at_equal_kl, paired
from benchmarks.study.arms import ARMS, DPO, FAMILIES, HEADLINE
from benchmarks.study.results import Results

Column = tuple[str, Callable[[str], str]]
"""A title, and the text of an arm's cell."""


class Tables:
    def __init__(self, results: Results, split: str) -> None:
        self._results = results
        finals = {name: [run for run in results.find(name, "final") if split in run] for name in ARMS}
        self._runs = {name: runs for name, runs in finals.items() if runs}
        self.seeds: dict[str, Seeds] = {
            name: {run["seed"]: run[split] for run in runs} for name, runs in self._runs.items()
        }
        self._names = {name for seeds in self.seeds.values() for metrics in seeds.values() for name in metrics}

    def build(self) -> dict[str, str]:
        """By the name of each one's place on the page."""
        return getattr(self, f"_{self._results.task}")() if self.seeds else {}

    def _solvable(self) -> dict[str, str]:
        figures = [self._mean("reward", ".3f"), self._mean("kl", ".2f", "KL"), self._mean("gap", ".3f")]
        gains = [*self._reward_gains(".3f", self._control), self._gain("gap", ".3f", self._control)]
        start = self._start({"start_reward": ".3f", "optimum_reward": ".3f", "optimum_kl": ".2f"})
        against_stock = [("arm", _code), *self._reward_gains(".3f", _stock), self._gain("gap", ".3f", _stock)]
        return {
            "solvable": f"{start}\n\n" + self._by_family([self._rate(), *figures, self._against(), *gains]),
            "solvable against dpo": _table(against_stock, [name for name in HEADLINE if name in self.seeds]),
            "solvable by rate": self._search(".2f"),
        }

    def _generation(self) -> dict[str, str]:
        figures = [self._mean("reward", ".2f"), self._mean("win_rate", ".1%"), self._mean("kl", ".1f", "KL")]
        figures += [self._mean("perplexity", ".0f"), self._mean("diversity", ".2f")]
        gains = [*self._reward_gains(".2f", _stock), self._gain("objective", ".2f", _stock)]
        own = [*self._reward_gains(".2f", self._control), self._gain("objective", ".2f", self._control)]
        start = self._start({"start_reward": ".2f", "start_perplexity": ".0f", "start_diversity": ".2f"})
        varied = [name for name in self.seeds if self._control(name) not in (None, DPO.name)]
        return {
            "generation": f"{start}\n\n" + _table([("arm", _code), self._rate(), *figures, *gains], self.seeds),
            "generation against controls": _table([("arm", _code), self._against(), *own], varied),
            "generation by rate": self._search(".1f"),
        }

    def _preferences(self) -> dict[str, str]:
        figures = [self._mean("accuracy", ".1%"), self._gain("accuracy", ".1%", _stock)]
        figures += [self._mean("win_rate", ".1%"), self._mean("kl", ".1f", "KL")] if "kl" in self._names else []
        first = next(iter(next(iter(self.seeds.values())).values()))
        cells = [
            (
                f"({cell}): {count}",
                lambda name, cell=cell: f"{self._average(name, lambda m: m['by_cell'][cell][0]):.0%}",
            )
            for cell, (_, count) in first["by_cell"].items()
        ]
        widths = [m["interval"][1] - m["interval"][0] for seeds in self.seeds.values() for m in seeds.values()]
        start = (
            f"{self._seed_count()}, on {first['pairs']} pairs. Resampling the prompts puts ± {fmean(widths) / 2:.1%} "
            f"on each accuracy. To prefer the longer response gives {first['longer_wins']:.1%}."
        )
        return {"preferences": f"{start}\n\n" + _table([("arm", _code), self._rate(), *figures, *cells], self.seeds)}

    def _search(self, form: str) -> str:
        """Reward and KL on the validation split, at each learning rate."""

        def cell(name: str, rate: float) -> str:
            runs = [run["validation"] for run in self._results.find(name, "tuning", learning_rate=rate)]
            text = f"{_number(fmean(run['reward'] for run in runs), form)} at {fmean(run['kl'] for run in runs):.1f}"
            return f"*{text}*" if rate == self._results.best_rate(name) else text

        rates = self._results.records[0]["settings"]["learning_rates"]
        columns = [(f"{1000 * rate:g}", functools.partial(cell, rate=rate)) for rate in rates]
        names = [DPO.name, *HEADLINE, DPO.halved().name]
        return _table([("arm", _code), *columns], [name for name in names if name in self.seeds])

    def _by_family(self, columns: list[Column]) -> str:
        rows = []
        for family, arms in FAMILIES.items():
            names = [arm.name for arm in arms if arm.name in self.seeds]
            rows += [family, *names] if names else []
        spaced = [(title, lambda row, cell=cell: cell(row) if row in ARMS else "") for title, cell in columns]
        return _table([("arm", lambda row: _code(row) if row in ARMS else f"*{row}*"), *spaced], rows)

    def _control(self, name: str) -> str | None:
        """Its own, or else the nearest that was run."""
        control = ARMS[name].control
        return control if control is None or control in self.seeds else self._control(control)

    def _against(self) -> Column:
        return "against", lambda name: _code(control) if (control := self._control(name)) else ""

    def _rate(self) -> Column:
        def cell(name: str) -> str:
            rate, rates = self._runs[name][0]["learning_rate"], self._runs[name][0]["settings"]["learning_rates"]
            return f"{1000 * rate:g}" + "†" * (rate in (min(rates), max(rates)))

        return "rate × 1000", cell

    def _average(self, name: str, read: Callable[[Any], float]) -> float:
        return fmean(map(read, self.seeds[name].values()))

    def _mean(self, metric: str, form: str, title: str | None = None) -> Column:
        return title or metric.replace("_", " "), lambda name: _number(self._average(name, lambda m: m[metric]), form)

    def _reward_gains(self, form: str, control_of: Callable[[str], str | None]) -> list[Column]:
        at_equal_kl = [("at equal KL", self._paired(gain_at_equal_kl, form, control_of))]
        return [self._gain("reward", form, control_of), *(at_equal_kl if "start_reward" in self._names else [])]

    def _gain(self, metric: str, form: str, control_of: Callable[[str], str | None]) -> Column:
        return f"Δ {metric}", self._paired(lambda ours, theirs: ours[metric] - theirs[metric], form, control_of)

    def _paired(
        self, difference: Callable[..., float], form: str, control_of: Callable[..., Any]
    ) -> Callable[..., str]:
        def cell(name: str) -> str:
            if (found := paired(self.seeds[name], self.seeds.get(control_of(name), {}), difference)) is None:
                return ""
            text = f"{_number(found.mean, f'+{form}')} ± {found.margin:{form}}"
            return f"**{text}**" if found.excludes_zero else text

        return cell

    def _seed_count(self) -> str:
        return "Seeds: " + " to ".join(dict.fromkeys(str(pick(map(len, self.seeds.values()))) for pick in (min, max)))

    def _start(self, forms: dict[str, str]) -> str:
        name = next(iter(self.seeds))
        means = [self._mean(metric, form) for metric, form in forms.items() if metric in self._names]
        return ". ".join([self._seed_count(), *(f"{_title(title)}: {cell(name)}" for title, cell in means)]) + "."


def _stock(name: str) -> str | None:
    return None if name == DPO.name else DPO.name


def _title(text: str) -> str:
    return text.capitalize().replace(" kl", " KL")


def _code(name: str) -> str:
    return f"`{name}`"


def _number(value: float, form: str) -> str:
    return format(value, form).replace("-", "−")


def _table(columns: list[Column], rows: Iterable[str]) -> str:
    lines = [[title for title, _ in columns], *([cell(row) for _, cell in columns] for row in rows)]
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|---" * len(columns) + "|", *body])
