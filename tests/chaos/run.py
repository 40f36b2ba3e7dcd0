"""One whole chaos run: the faults, the verdict and the picture."""

from tests.chaos import picture
from tests.chaos.checker import check
from tests.chaos.profiles import PROFILES, STORM_SECONDS
from tests.chaos.rounds import HEALING_LIMIT, ROLL_LIMIT, Rounds
from tests.chaos.stage import Stage


def run(cluster, folder, seed, faults=None, minutes=None, profile="faults", databases=False):
    longest = (60 * minutes if minutes else 10 * faults) + 2 * (STORM_SECONDS + HEALING_LIMIT + ROLL_LIMIT)
    with Stage(cluster, folder, longest, PROFILES[profile], databases=databases) as stage:
        if Rounds(stage, seed).run(faults, minutes):
            stage.world.save_evidence()
        if stage.databases:
            stage.databases.save(folder / "databases.jsonl")
    report = check(folder)
    (folder / "report.txt").write_text(f"{report}\n")
    picture.draw(folder, folder / "timeline.png")
    return report
