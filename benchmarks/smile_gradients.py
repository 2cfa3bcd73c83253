"""Repeats one run of a sweep, and prints the size and direction of SMILe's gradient."""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from mmengine.hooks import Hook
from torch.nn import functional as F

from mmsmile.config.loading import load_config
from mmsmile.engine.training import train
from mmsmile.utils.files import read_json

COLUMNS = (
    "SMILe's gradient over the classifier's",
    "Cosine of the two",
    "Cosine between classes: features",
    "Cosine between classes: projected",
)


class GradientProbeHook(Hook):
    """Records `COLUMNS` at each step, for the layers that SMILe and the classifier share."""

    def before_train(self, runner) -> None:
        """Wrap the loss's `terms` and the detector's `parse_losses`."""
        self.measurements = []
        detector = runner.detector
        head = detector.roi_head.comb_head
        parse_losses = detector.parse_losses
        compute_terms = head.loss_comb.terms
        shared_parameters = list(detector.roi_head.bbox_head.shared_fcs.parameters())

        def record_embeddings(_, inputs, output) -> None:
            self.embeddings = inputs[0], output

        def record_labels(embeddings, labels, membership):
            is_valid = membership.any(dim=1)
            self.labels = labels[is_valid]
            self.embeddings = [tensor[is_valid] for tensor in self.embeddings]
            return compute_terms(embeddings, labels, membership)

        def compute_gradient(loss: torch.Tensor) -> torch.Tensor:
            gradients = torch.autograd.grad(loss, shared_parameters, retain_graph=True)
            return torch.cat([gradient.flatten() for gradient in gradients])

        def record_gradients(losses: dict) -> tuple:
            smile_gradient = compute_gradient(losses["loss_intra"] + losses["loss_inter"])
            cls_gradient = compute_gradient(losses["loss_cls"])
            is_other_class = self.labels[:, None] != self.labels
            with torch.no_grad(), torch.autocast(smile_gradient.device.type, enabled=False):
                values = [
                    smile_gradient.norm() / cls_gradient.norm(),
                    F.cosine_similarity(smile_gradient, cls_gradient, dim=0),
                ]
                for tensor in self.embeddings:
                    normalized = F.normalize(tensor.float())
                    values.append((normalized @ normalized.T)[is_other_class].mean())
                self.measurements.append(torch.stack(values))
            return parse_losses(losses)

        head.register_forward_hook(record_embeddings)
        head.loss_comb.terms = record_labels
        detector.parse_losses = record_gradients


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="a finished sweep's directory")
    parser.add_argument("rows", nargs="+", help="names of its rows; the first run of each is used")
    args = parser.parse_args()
    runs = read_json(args.sweep / "sweep.json")["runs"]
    print(f"| Row | Steps | {' | '.join(COLUMNS)} |\n|{'---|' * (2 + len(COLUMNS))}")
    for row in args.rows:
        run_directory = next(run["folder"] for run in runs if run.get("row") == row)
        job = read_json(args.sweep / run_directory / "job.json")["job"]
        probe = GradientProbeHook()
        with TemporaryDirectory() as work_dir:
            options = job["options"] | {"work_dir": work_dir, "log_level": "WARNING"}
            train(load_config(job["config"], options), hooks=[probe])
        windows = {"first 15": probe.measurements[:15], "last 50": probe.measurements[-50:]}
        for steps, measurements in windows.items():
            medians = torch.stack(measurements).median(dim=0).values
            print(f"| {row} | {steps} | {' | '.join(f'{value:.2f}' for value in medians)} |")


if __name__ == "__main__":
    main()
