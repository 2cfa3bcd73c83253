"""The sampler and the collate function for episodes."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from mmdet.registry import DATA_SAMPLERS
from mmengine.dataset import DefaultSampler
from mmengine.registry import FUNCTIONS

from mmsmile.utils.errors import UserError


@DATA_SAMPLERS.register_module()
class EpisodeSampler:
    """An infinite batch sampler for `StreamTrainLoop` that yields each step's episode seed.

    Args:
        sampler: Supplies the seed and the rank.
        batch_size: Must be 1.

    Attributes:
        first_step: The step at which iteration starts. A resumed run sets it.
    """

    def __init__(self, sampler: DefaultSampler, batch_size: int) -> None:
        _require_single_episode(batch_size)
        self.sampler = sampler
        self.first_step = 0

    def __len__(self) -> int:
        """Return a nominal epoch length, which is used only for logging."""
        return len(self.sampler)

    def __iter__(self) -> Iterator[list[tuple[int, ...]]]:
        # The trailing 1 keeps these seeds distinct from those of the test episodes.
        return (
            [(self.sampler.seed, self.sampler.rank, step, 1)] for step in count(self.first_step)
        )


@FUNCTIONS.register_module(name="one_episode")
def collate_episode(batch: list[dict[str, Any]]) -> dict[str, Any]:
    """Collate a batch of one episode.

    Args:
        batch: A list of one `EpisodeDataset` item.

    Returns:
        That item, without a batch dimension.
    """
    _require_single_episode(len(batch))
    return batch[0]


def _require_single_episode(batch_size: int) -> None:
    if batch_size != 1:
        raise UserError(f"A batch is one episode, so batch_size must be 1, not {batch_size}.")
