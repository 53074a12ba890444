"""Runs two replicas on one PostgreSQL under paid load, breaks things at random, and then checks the billing.

Every call has a number. `callers` notes what each was told, `vendor` how often each arrived, and `audit` compares both
with the database. `injector` has the faults. All of it is on loopback.
"""
