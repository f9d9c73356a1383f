"""The kernel's side of the cores: it starts, feeds, watches and stops them.

`pool.py` keeps them between cells, `supervisor.py` sees one run through, and `stopping.py` ends a
run early.
"""
