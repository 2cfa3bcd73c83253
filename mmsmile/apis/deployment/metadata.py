"""The metadata of an exported model. Each value is stored as JSON under its own key."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from mmsmile import __version__
from mmsmile.utils.errors import UserError

ONNX_FORMAT_VERSION = 2
Score = Annotated[float, msgspec.Meta(ge=0, le=1)]


class OnnxMetadata(msgspec.Struct, frozen=True):
    """The properties of a model that `predict` and `evaluate` need beside the graph.

    An export is made to be shared, so it holds nothing that identifies the training images.

    Attributes:
        classes: The class names, in label order.
        novel_classes: The classes that were added to a base model.
        intensity_scale: The 16-bit value that maps to 255. See `convert_to_uint8`.
        score_threshold: The minimum score of the graph's outputs, and the default of `predict`.
        min_score: The threshold at which the graph returns all the checkpoint's detections.
    """

    classes: tuple[str, ...]
    novel_classes: tuple[str, ...]
    intensity_scale: Annotated[int, msgspec.Meta(gt=0)] | None
    score_threshold: Score
    min_score: Score


def encode_metadata(metadata: OnnxMetadata) -> dict[str, str]:
    """Convert metadata to the strings that an ONNX file stores.

    Args:
        metadata: The model's properties.

    Returns:
        The file's `metadata_props`, including the versions.
    """
    properties = {key: json.dumps(value) for key, value in msgspec.structs.asdict(metadata).items()}
    return properties | {"format_version": str(ONNX_FORMAT_VERSION), "mmsmile_version": __version__}


def decode_metadata(properties: Mapping[str, str], path: Path) -> OnnxMetadata:
    """Validate and parse the metadata of an ONNX file.

    Args:
        properties: The file's `metadata_props`.
        path: The file, for error messages.

    Returns:
        The model's properties.

    Raises:
        UserError: If another program or format version wrote the file, or a value is invalid.
    """
    if "mmsmile_version" not in properties:
        raise UserError(
            f"{path} has no mmsmile_version in its metadata. Expected an ONNX file that "
            "`mmsmile export` wrote."
        )
    version = properties.get("format_version", "")
    if version != str(ONNX_FORMAT_VERSION):
        is_newer = version.isdecimal() and int(version) > ONNX_FORMAT_VERSION
        advice = "Upgrade mmsmile" if is_newer else "Export the checkpoint again: `mmsmile export`"
        raise UserError(
            f"{path} has format_version={version}, from mmsmile {properties['mmsmile_version']}. "
            f"Expected {ONNX_FORMAT_VERSION}. {advice}."
        )
    try:
        keys = properties.keys() & OnnxMetadata.__struct_fields__
        return msgspec.convert({key: json.loads(properties[key]) for key in keys}, OnnxMetadata)
    except (ValueError, msgspec.ValidationError) as error:
        raise UserError(
            f"{path} has invalid metadata: {error}. Export the checkpoint again."
        ) from error
