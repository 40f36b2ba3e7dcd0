"""A results file: {row: [the figures of each trial]}. It is written after every trial."""

import json
import statistics
from pathlib import Path

OUT = Path(__file__).parents[3] / "out"


class Results:
    """A row's first new trial replaces those of an earlier run, unless `keep` is set."""

    def __init__(self, name, keep=False):
        self._file = OUT / f"{name}.json"
        self.rows = json.loads(self._file.read_text()) if self._file.exists() else {}
        self._continued = set(self.rows) if keep else set()

    def add(self, row, **figures):
        if row not in self._continued:
            self._continued.add(row)
            self.rows[row] = []
        self.rows[row].append(json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3)))
        OUT.mkdir(exist_ok=True)
        self._file.write_text(json.dumps(self.rows, indent=1))
        print(row, self.rows[row][-1], flush=True)

    def values(self, row, figure="seconds"):
        return [trial[figure] for trial in self.rows[row] if figure in trial]

    def median(self, row, figure="seconds"):
        return statistics.median(self.values(row, figure))

    def show(self, *totals):
        print(f"{'':<58}{'trials':>7}{'median s':>10}{'worst s':>9}" + "".join(f"{name:>13}" for name in totals))
        for row, trials in self.rows.items():
            sums = "".join(f"{sum(self.values(row, name)):>13}" for name in totals)
            print(f"{row:<58}{len(trials):>7}{self.median(row):>10.3f}{max(self.values(row)):>9.3f}{sums}")

    def compare(self, row, other):
        if row in self.rows and other in self.rows:
            print(f"{row} / {other}: {self.median(row) / self.median(other):.2f}")
