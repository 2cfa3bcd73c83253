"""The names of a dataset's splits, and the purposes that select among them."""

from typing import Literal

Split = Literal["train", "val", "test"]

# "val" is for model selection. "report" is for a validation score that selects nothing.
Purpose = Literal["train", "val", "test", "report"]
