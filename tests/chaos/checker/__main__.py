"""Checks saved runs again: python -m tests.chaos.checker FOLDER..."""

import sys
from pathlib import Path

from tests.chaos.checker import check

reports = [check(Path(folder)) for folder in sys.argv[1:] or sys.exit(__doc__)]
print(*reports, sep="\n\n")
sys.exit(not all(report.passed for report in reports))
