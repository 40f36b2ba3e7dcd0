"""A process in kazoo's `Election`. Arguments: connect string, path, id, session timeout in ms."""

import sys
import threading
import time

from kazoo.client import KazooClient, KazooState


def main(hosts, path, name, session_ms):
    client = KazooClient(hosts, timeout=int(session_ms) / 1000)
    lost = threading.Event()
    # As kazoo's own Lock does, it takes LOST for the end of its hold.
    client.add_listener(lambda state: lost.set() if state == KazooState.LOST else None)
    client.start(30)

    def lead():
        last = now = time.monotonic()
        print("start", now, 0, flush=True)
        while not lost.wait(0.002):
            last, now = now, time.monotonic()
        print("stop", last, flush=True)

    client.Election(path, name).run(lead)


if __name__ == "__main__":
    main(*sys.argv[1:])
