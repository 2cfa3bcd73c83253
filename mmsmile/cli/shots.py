"""Sample K boxes per class reproducibly, and save them as COCO JSON."""

import logging
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from os.path import isfile
from pathlib import Path

from mmsmile.cli.arguments import add_data_argument, parse_positive_integer
from mmsmile.utils.errors import UserError
from mmsmile.utils.filenames import read_coco_provenance

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mmsmile shots` to `parser`."""
    add_data_argument(parser)
    parser.add_argument(
        "--shots", type=parse_positive_integer, required=True, metavar="K", help="shots per class"
    )
    parser.add_argument("--seed", type=int, default=0, help="sampling seed (default: 0)")
    parser.add_argument(
        "--whole-images",
        action="store_true",
        help="sample fully annotated images until each class occurs in K of them",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.json", help="output file")


def run_command(args: Namespace) -> None:
    """Run `mmsmile shots` with the parsed `args`."""
    from mmsmile.datasets.formats.coco.writer import write_coco
    from mmsmile.datasets.formats.dispatch import read_annotations
    from mmsmile.datasets.shot_sampling import (
        list_insufficient_classes,
        sample_box_shots,
        sample_image_shots,
    )

    if args.out.suffix.lower() != ".json":
        raise UserError(f"--out must end in .json to be readable as COCO, got {args.out}.")
    annotations = read_annotations(args.data, "train", args.shots)
    source = annotations.source
    _require_replaceable(args.out, source)
    sample_shots = sample_image_shots if args.whole_images else sample_box_shots
    records = sample_shots(annotations.records, annotations.classes, args.shots, args.seed)
    if not records:
        raise UserError(f"{source} has no box to sample.")
    insufficient_classes = list_insufficient_classes(
        records, annotations.classes, args.shots, args.whole_images
    )
    if insufficient_classes:
        unit = "images" if args.whole_images else "boxes"
        class_list = ", ".join(insufficient_classes)
        logger.warning("These classes have fewer than %d %s: %s.", args.shots, unit, class_list)
    provenance = {
        "source": source,
        "shots": args.shots,
        "seed": args.seed,
        "whole_images": args.whole_images,
    }
    write_coco(args.out, replace(annotations, records=records), provenance)
    box_count = sum(len(record.names) for record in records)
    print(f"Wrote {box_count} boxes in {len(records)} images from {source} to {args.out}")


def _require_replaceable(path: Path, source: str) -> None:
    """Raise unless `path` is new, or is an earlier shot file that is not among the inputs."""
    from mmsmile.utils.outputs.transaction import require_replaceable_file

    if not path.exists():
        return
    input_paths = (source, *source.split(" + "))
    if any(isfile(input_path) and path.samefile(input_path) for input_path in input_paths):
        raise UserError(f"--out {path} would replace the annotations that it is sampled from.")
    require_replaceable_file(path, lambda file: "whole_images" in read_coco_provenance(file))
