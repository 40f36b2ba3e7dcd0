"""A consumer that keeps its place in shared data, so that its successor goes on where it stopped.

Run it beside two agents of `tenure dev`, and freeze the leader with Ctrl-Z. Once it is back, it is deposed, and
the store refuses the cursor that it was about to write.
"""

import time

import tenure

ELECTION = "workers/orders"
client = tenure.Client()


def process(item):
    print(f"processing {item}", flush=True)
    time.sleep(0.2)


while True:
    with client.leadership(ELECTION) as leadership:
        print(f"elected {leadership.token}", flush=True)
        try:
            cursor = int(client.get("orders/cursor") or 0)
            while leadership.held:
                process(cursor)
                cursor += 1
                client.put("orders/cursor", str(cursor), token=leadership.token, election=ELECTION)
        except tenure.Fenced:
            print("fenced", flush=True)
        except tenure.Unavailable as error:
            print(f"unavailable: {error}", flush=True)
    print("deposed", flush=True)
