"""Runs two replicas on one PostgreSQL under paid load, breaks things at random, and then checks the books.

Every call has a number. `callers` notes what each was told, `vendor` how often each arrived, and `audit` holds both
against the database. `trouble` has the faults. All of it is on loopback.
"""
