"""Few-shot object detection with submodular losses.

The public API is imported lazily, so commands that do not need torch start without loading it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmsmile.utils.garbage_collection import disable_gc

if TYPE_CHECKING:
    from mmsmile.apis.classifier import FewShotClassifier
    from mmsmile.apis.detector import Detector
    from mmsmile.apis.fitting import fit
    from mmsmile.apis.prediction import Prediction

__version__ = "0.2.0"
__all__ = ["Detector", "FewShotClassifier", "Prediction", "fit"]

_API_MODULES = {
    "Detector": "detector",
    "FewShotClassifier": "classifier",
    "Prediction": "prediction",
    "fit": "fitting",
}


def __getattr__(name: str) -> Any:
    if name not in _API_MODULES:
        raise AttributeError(f"module 'mmsmile' has no attribute {name!r}")
    with disable_gc():
        return getattr(import_module(f"mmsmile.apis.{_API_MODULES[name]}"), name)
