"""What the library raises. A bad name or an oversized value raises ValueError."""


class Error(Exception):
    """The agent refused a request. The base of the others."""


class Unavailable(Error):
    """The agent or its store gave no answer. A write may or may not have been made."""


class Fenced(Error):
    """The token's tenure is over. Nothing was written."""


class Deposed(Error):
    """The body of `AsyncClient.leadership` was cancelled because this member stopped leading."""
