"""Fences a database that knows nothing of Tenure: python ledger.py ledger.db

The database remembers the newest token that it has seen. Each transaction first raises that mark to its own
token, and goes no further if the mark is higher. The statement locks the row, so the same SQL fences PostgreSQL.
"""

import sqlite3
import sys
import time

import tenure

SCHEMA = """
CREATE TABLE IF NOT EXISTS fence (election TEXT PRIMARY KEY, token BIGINT NOT NULL);
CREATE TABLE IF NOT EXISTS ledger (entry TEXT NOT NULL, token BIGINT NOT NULL);
INSERT INTO fence VALUES ('main', 0) ON CONFLICT DO NOTHING;
"""


def append(database, token, entry):
    """Whether the entry was written."""
    with database:
        fence = database.execute("UPDATE fence SET token = ? WHERE election = 'main' AND token <= ?", (token, token))
        if fence.rowcount == 0:
            return False
        database.execute("INSERT INTO ledger VALUES (?, ?)", (entry, token))
        return True


def prepare_entry():
    """Slow work. The lease can run out here, after the check and before the write."""
    print("preparing", flush=True)
    time.sleep(0.2)
    return time.ctime()


database = sqlite3.connect(sys.argv[1], timeout=30)
database.executescript(SCHEMA)
client = tenure.Client()
while True:
    with client.leadership() as leadership:
        while leadership.held:
            written = append(database, leadership.token, prepare_entry())
            print("written" if written else "refused", leadership.token, flush=True)
