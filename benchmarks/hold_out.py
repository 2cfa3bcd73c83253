"""Splits a fifth of VOC 2007's trainval images off as a validation set, for tuning."""

from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

from mmsmile.datasets.formats.coco.writer import write_coco
from mmsmile.datasets.formats.dispatch import read_annotations


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds VOCdevkit")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/held_out"))
    args = parser.parse_args()
    pool = read_annotations(args.data / "VOCdevkit/VOC2007", "train")
    for name, is_validation in (("train", False), ("val", True)):
        records = [
            record for index, record in enumerate(pool.records) if (index % 5 == 0) == is_validation
        ]
        write_coco(
            args.out / f"{name}.json", replace(pool, records=records), {"source": pool.source}
        )


if __name__ == "__main__":
    main()
