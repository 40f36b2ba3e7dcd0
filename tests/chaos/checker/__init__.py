"""Judges a chaos run from its saved files. It shares no code with Tenure, nor with what deals the faults."""

import statistics
from collections import Counter, defaultdict
from functools import partial

from tests.chaos.checker import evidence, leases, record, requests, routing, service, writes
from tests.chaos.checker.tenures import tenures_of

SHOWN = 5  # violations of each check


class Report:
    """By (check, group): `looked_at` counts the evidence of each kind, and `violations` lists what was wrong."""

    def __init__(self):
        self.looked_at, self.violations = defaultdict(Counter), defaultdict(list)
        self.faults, self.missed, self.recoveries = Counter(), 0, {}

    def add(self, check, group, findings):
        looked_at = self.looked_at[check, group]
        for what, problem in findings:
            looked_at[what] += 1
            if problem:
                self.violations[check, group].append(problem)

    @property
    def broken(self):
        return {check for check, _ in self.violations}

    @property
    def unproven(self):
        """The checks that had nothing to look at in some group."""
        return {check for (check, _), counts in self.looked_at.items() if not counts}

    @property
    def passed(self):
        return not self.broken and not self.unproven

    def __str__(self):
        lines = [f"{self.faults.total()} faults took effect, and {self.missed} more hit nothing:"]
        lines += ["  " + ", ".join(f"{kind} {count}" for kind, count in sorted(self.faults.items())), ""]
        lines.append(f"{'Check':14}{'Group':11}{'Violations':12}Evidence")
        for (check, group), counts in self.looked_at.items():
            seen = ", ".join(f"{count} {what}" for what, count in counts.items()) or "NONE"
            lines.append(f"{check:14}{group:11}{len(self.violations.get((check, group), [])):<12}{seen}")
        lines.append("")
        for group, times in self.recoveries.items():
            if times:
                figures = f"median {statistics.median(times):.1f} s, worst {max(times):.1f} s (n={len(times)})"
                lines.append(f"From healing to service, {group}: {figures}")
        for (check, group), problems in self.violations.items():
            lines += [f"VIOLATION of {check}, {group}: {problem}" for problem in problems[:SHOWN]]
        return "\n".join([*lines, "Passed" if self.passed else "FAILED"])


def check(folder):
    return judge(evidence.read(folder))


def judge(run):
    report = Report()
    report.faults.update(fault["kind"] for fault in run.faults if fault["effect"])
    report.missed = len(run.faults) - report.faults.total()
    checks = {
        "P1": leases.one_holder,
        "P2": leases.tokens_rise,
        "P3": leases.gate_shuts,
        "P4": routing.one_route,
        "P5": record.linearizable,
        "requests": requests.once_and_with_their_token,
        "stale answers": leases.no_stale_answers,
        "stale writes": record.no_stale_writes,
        "recovery": partial(service.recovers, rounds=run.rounds),
    }
    if run.profile == "load":
        checks["kept tenures"] = partial(service.ends_are_explained, faults=run.faults)
    else:
        checks["P6"] = partial(service.outlasts_the_control_plane, drills=run.drills)
    groups = [(group, tenures_of(group)) for group in run.groups]
    for name, findings in checks.items():
        for group, tenures in groups:
            report.add(name, group.name, findings(group, tenures))
    for database in run.databases:
        report.add("P7", database["group"], writes.none_is_lost(database))
    report.add("crashes", "all", (service.no_restarts if run.profile == "load" else service.no_crashes)(run.pods))
    for group, tenures in groups:
        report.recoveries[group.name] = [service.recovery_time(group, tenures, each) for each in run.rounds]
    return report
