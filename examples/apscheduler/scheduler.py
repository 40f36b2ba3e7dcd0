"""Runs an APScheduler scheduler while this member leads.

pip install tenure 'apscheduler<4'
python scheduler.py
"""

import signal

from apscheduler.schedulers.background import BackgroundScheduler

import tenure

ELECTION = "jobs/apscheduler"
client = tenure.Client()
scheduler = BackgroundScheduler(timezone="UTC")


@scheduler.scheduled_job("interval", seconds=0.25, coalesce=True)
def tick():
    # After a long pause, the scheduler's threads may wake before the listener's does.
    if token := client.token(ELECTION):
        say(f"tick {token}")


class RunWhileLeading:
    def elected(self, token):
        say(f"elected {token}")
        scheduler.resume()

    def deposed(self):
        scheduler.pause()
        say("deposed")


def say(line):
    print(line + "\n", end="", flush=True)


scheduler.start(paused=True)
say("ready")
client.add_listener(RunWhileLeading(), ELECTION)
client.register(ELECTION)

signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    signal.pause()
except KeyboardInterrupt:
    client.close()  # deposes the listener, and lets another member take over at once
