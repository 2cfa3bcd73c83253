"""SMILe's set functions, one per module. Every module in this package is imported automatically.

A set function takes a `ClassSets` and λ. It returns its term summed over the classes (intra) or
over the pairs of classes (inter). Configs refer to it by its `__name__`.
"""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules

from torch import Tensor

from mmsmile.models.losses.class_sets import ClassSets

SetFunction = Callable[[ClassSets, float], Tensor]

INTRA_FUNCTIONS: dict[str, SetFunction] = {}
INTER_FUNCTIONS: dict[str, SetFunction] = {}
PADDING_AWARE_FUNCTIONS: set[SetFunction] = set()


def intra(function: SetFunction) -> SetFunction:
    """Register a function under its name for `SMILeLoss(intra=...)`.

    Args:
        function: Computes the intra-class term.

    Returns:
        `function`, unchanged.
    """
    INTRA_FUNCTIONS[function.__name__] = function
    return function


def inter(function: SetFunction) -> SetFunction:
    """Register a function under its name for `SMILeLoss(inter=...)`.

    Args:
        function: Computes the inter-class term.

    Returns:
        `function`, unchanged.
    """
    INTER_FUNCTIONS[function.__name__] = function
    return function


def supports_padding(function: SetFunction) -> SetFunction:
    """Mark a function as able to run on padded batches, which have static shapes.

    Args:
        function: A set function to which empty classes and embeddings without a class add nothing.

    Returns:
        `function`, unchanged.
    """
    PADDING_AWARE_FUNCTIONS.add(function)
    return function


for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
