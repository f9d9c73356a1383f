"""huggingface_hub: where it keeps downloads, and how a trace takes it offline."""

import os
import sys

from xla_magics.base.patching import add
from xla_magics.integrations.interface import Integration

_CACHE_VARIABLES = ("HF_HUB_CACHE", "HF_DATASETS_CACHE")
_CACHES_IN_HF_HOME = ("hub", "datasets", "modules", "xet")


class HuggingFaceHub(Integration):
    """The library through which transformers, timm and datasets download."""

    packages = ("huggingface_hub",)

    def cache_folders(self) -> list[str]:
        folders = [os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name)]
        if home := os.environ.get("HF_HOME"):
            folders += [os.path.join(home, cache) for cache in _CACHES_IN_HF_HOME]
        return folders

    def go_offline(self) -> None:
        """Have a model that is built again find its config without a connection.

        Version 2.8 reads the variable only when it is imported, so its copy is set too.
        """
        os.environ["HF_HUB_OFFLINE"] = "1"
        if constants := sys.modules.get("huggingface_hub.constants"):
            add(constants, HF_HUB_OFFLINE=True)
