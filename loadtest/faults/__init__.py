"""Runs three replicas on one PostgreSQL under paid load, breaks things at random, and then checks the promises.

Every plain call has a number. `callers` notes what each was told, `vendor` how often each arrived, and `audit` compares
both with the database. Meanwhile a `crowd` places `orders`, which have names: `repeaters` give up and repeat,
`approvals` wait for a person, and `racers` spend small limits. `order_audit` checks those, and `planted` tests it.
`injector` has the faults. All of it is on loopback.
"""
