"""scikit-learn, with SciPy beneath it: both are slow to import."""

from xla_magics.integrations.interface import Integration


class ScikitLearn(Integration):
    """Has the launcher import them once for all the cores."""

    packages = ("sklearn", "scipy")
    is_preloaded = True
