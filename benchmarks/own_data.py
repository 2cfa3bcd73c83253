"""Evaluates `mmsmile fit` on ten images per class, against a DETR trained twice as long."""

from argparse import ArgumentParser
from pathlib import Path
from statistics import mean

from measure import run_mmsmile, run_python

# The directory to sample shots from, and the test set.
DATASETS = {
    "bccd": ("bccd", "bccd"),
    "chess": ("chess", "chess"),
    "aquarium": ("aquarium/valid", "aquarium/test"),
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the three datasets")
    parser.add_argument("--sets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--detr-seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--out", type=Path, default=Path("work_dirs/own_data"))
    args = parser.parse_args()
    for name in args.sets:
        pool, test = (args.data / directory for directory in DATASETS[name])
        ap50_values = []
        for seed in args.seeds:
            shots = args.out / f"{name}{seed}.json"
            model = args.out / f"{name}{seed}"
            run_mmsmile(
                "shots", pool, "--shots", 10, "--whole-images", "--seed", seed, "--out", shots
            )
            fit = run_mmsmile("fit", shots, "--out", model, "--overwrite")
            scores = run_mmsmile("evaluate", test, model, "--json").parse_last_line()
            ap50_values.append(scores["AP50"])
            print(f"{name} {seed} fit: AP50 {ap50_values[-1]:.1f}, AP {scores['AP']:.1f}, {fit}")
            if seed in args.detr_seeds:
                script = Path(__file__).with_name("detr_baseline.py")
                detr = run_python(script, shots, test, "--seconds", 2 * fit.seconds)
                scores = detr.parse_last_line()
                print(
                    f"{name} {seed} DETR: AP50 {scores['AP50']:.1f}, AP {scores['AP']:.1f}, {detr}"
                )
        print(f"{name}: mean AP50 {mean(ap50_values):.1f}")


if __name__ == "__main__":
    main()
