"""A frozen copy of a detector's submodule, with its weights at the start of the stage."""

import copy
from typing import Any

from torch import nn


class FrozenCopy(nn.Module):
    """A module that holds a frozen copy of another. Loading a checkpoint refreshes the copy.

    Args:
        student: The module to copy.

    Attributes:
        head: The frozen copy.
        source_module_path: The dotted path, in the detector, of the module to refresh `head` from.
    """

    source_module_path = "roi_head.bbox_head"

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.head: Any = copy.deepcopy(student).requires_grad_(False)

    def copy_weights_from(self, student: nn.Module) -> None:
        """Overwrite the weights of `head`.

        Args:
            student: The module at `source_module_path`.
        """
        self.head.load_state_dict(student.state_dict())
