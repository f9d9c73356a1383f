"""Works out a graph's memory and time on a TPU from its HLO, with no torch.

HLO is the form in which XLA holds a program. Begin with `estimate` for memory and `roofline` for
time. Only `tpu_compiler/` starts a process or needs libtpu.
"""
