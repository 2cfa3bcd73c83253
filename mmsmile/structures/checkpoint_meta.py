"""Provenance in a checkpoint's `meta`."""

from collections.abc import Mapping
from typing import Any


def is_converted(meta: Mapping[str, Any]) -> bool:
    """Check the origin of a checkpoint.

    Args:
        meta: The checkpoint's `meta`.

    Returns:
        Whether `mmsmile convert` wrote the checkpoint.
    """
    return meta.get("iter") is None


def get_pretrained(meta: Mapping[str, Any]) -> dict[str, str | None] | None:
    """Identify the pretrained weights that a checkpoint's first stage loaded.

    Args:
        meta: The checkpoint's `meta`. Releases up to 0.2.0 stored only `model.pretrained`, and
            only in the first stage.

    Returns:
        The `source` and the `sha256` of the weights, or None if none are recorded.
    """
    if "pretrained" in meta or is_converted(meta):
        return meta.get("pretrained")
    source = meta["model"].get("pretrained")
    return {"source": source, "sha256": None} if source else None
