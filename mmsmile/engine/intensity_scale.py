"""Selection of the single scale by which a run converts 16-bit images to uint8."""

from pathlib import Path

from mmengine.config import Config

from mmsmile.config.stage_inputs import StageInputs
from mmsmile.datasets.tasks.parsing import parse_task
from mmsmile.engine.checkpoint import read_checkpoint
from mmsmile.engine.runner.resume import can_resume
from mmsmile.utils.errors import UserError, require_integer
from mmsmile.utils.filenames import get_last_checkpoint
from mmsmile.utils.image_io import compute_intensity_scale, find_clipped_image


def choose_intensity_scale(cfg: Config, inputs: StageInputs) -> int | None:
    """Choose the scale of the resumed run, the config, the base model or the training images.

    The first of these that has a scale takes precedence.

    Args:
        cfg: The resolved config, with `load_from` set if the stage has a base model.
        inputs: The cache of the stage's input files.

    Returns:
        The 16-bit value that maps to 255, or None if no scale is needed.

    Raises:
        UserError: If the config contradicts the resumed run, or the base model's scale would clip
            a training image.
    """
    task = parse_task(cfg.task)
    requested_scale = cfg.get("intensity_scale")
    if can_resume(cfg):
        checkpoint_path = get_last_checkpoint(Path(cfg.work_dir))
        stored_scale = read_checkpoint(checkpoint_path, task.kind)["meta"].get("intensity_scale")
        if requested_scale not in (None, stored_scale):
            raise UserError(
                f"Cannot resume {checkpoint_path}: its intensity_scale is {stored_scale}, but the "
                f"config sets {requested_scale}."
            )
        return stored_scale
    if requested_scale is not None:
        require_integer("intensity_scale", requested_scale, 1)
        return requested_scale
    image_paths = inputs.list_training_images(task)
    data_scale = compute_intensity_scale(image_paths)
    if not cfg.get("load_from"):
        return data_scale
    base_scale = read_checkpoint(Path(cfg.load_from), task.kind)["meta"].get("intensity_scale")
    if not (base_scale and data_scale and data_scale > base_scale):
        return base_scale or data_scale
    clipped_path = find_clipped_image(image_paths, base_scale)
    if clipped_path:
        raise UserError(
            f"{cfg.load_from} maps the 16-bit value {base_scale} to white, and {clipped_path} is "
            f"brighter. If these images have more bits, set intensity_scale={data_scale}. To clip "
            f"them instead, set intensity_scale={base_scale}."
        )
    return base_scale
