"""A whole group on one machine, for `tenure dev` and for users' tests.

group.py       the store, and what users call     app.py       the user's side, made of the next six
agents.py      starts and stops the agents        programs.py  runs one copy of the command
manifest.py    reads the user's files             ports.py     gives each copy ports of its own
validation.py  checks them as an API server       binds.py     moves an unchanged program to them
roster.py      the members and settings           services.py  a local port for each Service
watch.py       reports leaders, health and jobs   pod.py       containers, for hooks, exec jobs and runOnLeader
promotion.py   reports what the hooks do          volumes.py   a directory for each of their volumes
"""

from tenure.local.group import LocalGroup

__all__ = ["LocalGroup"]
