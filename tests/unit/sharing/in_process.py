"""Joins the kernel's side of sharing to the cores' side, all in one process."""

import ast
import functools
import math
import pickle
import textwrap

from xla_magics.sharing.changes.inventory import Holding, Inventory
from xla_magics.sharing.core.core_heap import CoreHeap
from xla_magics.sharing.core.outgoing_changes import ChangeExchange
from xla_magics.sharing.core.own_names import CopyWatch, with_their_wholes
from xla_magics.sharing.kernel.bring_home import bring_home
from xla_magics.sharing.kernel.ordinary_reads import OrdinaryReads
from xla_magics.sharing.kernel.shared_state import SharedState
from xla_magics.source.names import analyse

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
        self.core_heap = CoreHeap(self.namespace, "", device=None)
        self.change_exchange = ChangeExchange(self.core_heap)

    def run(self, parcel, source, stores, most_bytes):
        self.core_heap.receive(over_the_wire(parcel))
        copies, before = CopyWatch(self.namespace, parcel), dict(self.namespace)
        exec(source, self.namespace)
        names = {name for name in self.namespace if name[0] != "_" and name != "rank"}
        holdings = {name: Holding(type(self.namespace[name]).__name__) for name in names}
        stores |= {name for name in names if before.get(name, self) is not self.namespace[name]}
        assigned = frozenset(stores - self.core_heap.bound_boxes().keys())
        changes = self.change_exchange.offer(most_bytes)
        changes.changed_copies = copies.changed()
        return Inventory(holdings, assigned), over_the_wire(changes)

    def survey(self, parcel, names):
        self.core_heap.receive(over_the_wire(parcel))
        own = with_their_wholes(self.core_heap, names)
        return over_the_wire(self.change_exchange.offer(math.inf, own=own))


class Notebook:
    may_lend = True

    def __init__(self, ranks=2):
        self.namespace, self._ranks = new_namespace(), ranks
        self.shared_state = SharedState(self.namespace)
        self.cores = [Core(rank) for rank in range(ranks)]

    def read(self, source):
        """Does what precedes an ordinary cell, and returns its warnings."""
        read = functools.partial(OrdinaryReads.of_cell, ast.parse(source), self.namespace)
        return " ".join(bring_home(self.shared_state, read, self._survey))

    def run(self, source):
        warnings = self.read(source := textwrap.dedent(source))
        exec(source, self.namespace)
        for name in analyse(ast.parse(source)).certain_stores:
            self.shared_state.notice_assignment(name)
        self.shared_state.notice_rebinding()
        return warnings

    def _survey(self, names, nodes):
        sending = self.shared_state.plan_survey(names, nodes)
        changes = [core.survey(sending.parcel, names) for core in self.cores]
        sending.commit()
        accepted, refused = self.shared_state.record_survey(names, changes, self._fetch)
        for core in self.cores:
            core.change_exchange.settle(accepted)
        return refused

    def _fetch(self, accepted):
        self.shipment = self.cores[0].change_exchange.latest.pack(accepted, self.may_lend)
        return over_the_wire(self.shipment)

    def value(self, expression):
        self.read(expression)
        return eval(expression, self.namespace)

    def step(self, source, independent=False, most_bytes=math.inf):
        """Returns the notes."""
        names = analyse(ast.parse(source := textwrap.dedent(source)))
        self.plan = plan = self.shared_state.plan(names, {"rank"}, source=source)
        self.parcel = plan.sending.parcel
        reports = [
            c.run(self.parcel, source, {*names.certain_stores}, most_bytes) for c in self.cores
        ]
        inventories, changes = zip(*reports, strict=True)
        self.shared_state.record_sent(plan)
        self.shared_state.record_run(plan, source, inventories, independent)
        self.shipment = None
        verdict = self.shared_state.come_home(changes, self._fetch, independent)
        for core in self.cores:
            core.change_exchange.settle(*verdict)
        return " ".join(plan.notes)

    def on_cores(self, expression):
        self.notes = self.step(f"answer = {expression}")
        return [core.namespace["answer"] for core in self.cores]

    def pull(self, name, rank=0):
        core = self.cores[rank]
        stream = core.core_heap.dump_copy(core.namespace[name])
        self.shared_state.record_copy(name, self.shared_state.heap.load_copy(stream))

    def restart(self, fresh=False):
        self.cores = [Core(rank) for rank in range(self._ranks)]
        return self.shared_state.record_restart(rewinds=fresh)
