"""A notebook and its cores in one process, on the host: the real books, with no processes."""

import ast
import math
import pickle
import textwrap

from xla_magics.transfer.departure import Departures
from xla_magics.transfer.ledger import Holding, Inventory, Ledger
from xla_magics.transfer.names import analyse
from xla_magics.transfer.replica import Replica

START = """
import collections, copy, dataclasses, functools, types, threading
import numpy as np, torch
from torch import nn
"""


def new_namespace():
    namespace = {"__name__": "__main__"}
    exec(START, namespace)
    return namespace


def over_the_wire(message):
    return pickle.loads(pickle.dumps(message))


class Core:
    def __init__(self, rank):
        self.namespace = {"__name__": "__main__", "rank": rank}
        self.replica = Replica(self.namespace, "", device=None)
        self.departures = Departures(self.replica)

    def run(self, parcel, source, stores, most_bytes):
        self.replica.receive(over_the_wire(parcel))
        exec(source, self.namespace)
        names = {name for name in self.namespace if name[0] != "_" and name != "rank"}
        holdings = {name: Holding(type(self.namespace[name]).__name__) for name in names}
        assigned = frozenset(stores - self.replica.bound_boxes().keys())
        return Inventory(holdings, assigned), over_the_wire(self.departures.offer(most_bytes))


class Notebook:
    may_lend = True

    def __init__(self, ranks=2):
        self.namespace, self._ranks = new_namespace(), ranks
        self.ledger = Ledger(self.namespace)
        self.cores = [Core(rank) for rank in range(ranks)]

    def run(self, source):
        exec(source := textwrap.dedent(source), self.namespace)
        for name in analyse(ast.parse(source)).certain_stores:
            self.ledger.notice_assignment(name)
        self.ledger.notice_rebinding()

    def value(self, expression):
        return eval(expression, self.namespace)

    def step(self, source, independent=False, most_bytes=math.inf):
        """Returns the notes."""
        names = analyse(ast.parse(source := textwrap.dedent(source)))
        self.plan = plan = self.ledger.plan(names, {"rank"})
        self.parcel = plan.sending.parcel
        reports = [c.run(self.parcel, source, names.stores.keys(), most_bytes) for c in self.cores]
        inventories, changes = zip(*reports, strict=True)
        self.ledger.record_sent(plan)
        self.ledger.record_run(plan, source, inventories)

        def fetch(accepted):
            self.shipment = self.cores[0].departures.latest.pack(accepted, self.may_lend)
            return over_the_wire(self.shipment)

        self.shipment = None
        verdict = self.ledger.come_home(changes, fetch, independent)
        for core in self.cores:
            core.departures.settle(*verdict)
        return " ".join(plan.notes)

    def on_cores(self, expression):
        self.notes = self.step(f"answer = {expression}")
        return [core.namespace["answer"] for core in self.cores]

    def pull(self, name, rank=0):
        core = self.cores[rank]
        stream = core.replica.dump_copy(core.namespace[name])
        self.ledger.record_copy(name, self.ledger.home.load_copy(stream))

    def restart(self, fresh=False):
        self.cores = [Core(rank) for rank in range(self._ranks)]
        return self.ledger.record_restart(rewinds=fresh)
