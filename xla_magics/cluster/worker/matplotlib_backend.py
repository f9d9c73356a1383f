"""The cores' matplotlib back end: Agg, with figures shown in the notebook."""

from matplotlib.backends.backend_agg import FigureCanvasAgg as FigureCanvas

from xla_magics.cluster.worker.displays import show

__all__ = ["FigureCanvas", "show"]
