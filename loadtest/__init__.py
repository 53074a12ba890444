"""Measures what a request costs toolgate, beside what nginx spends to move the same bytes.

The server under test has one core to itself. wrk, the upstream, PostgreSQL and this program share another. Keys, rate
limits, validation, billing and logging are all on. `scenarios` says what is asked of each server, `rounds` how it is
measured, and `wrk` and `ledger` what makes a run fail.
"""


class Failure(Exception):
    """Ends the run, with a message for whoever started it."""
