"""Watches a run from the kernel: samples of memory over time, their log, and findings.

`monitor` takes the samples, `timeline` keeps them, `log` writes them to a file and `views` draws
them. `findings` and `mistakes` judge what the cores report about a run, whether or not the watch is
on.
"""
