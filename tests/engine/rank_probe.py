"""A hook for a two-process run that removes rank 1's boxes, and records each rank's state."""

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook


@HOOKS.register_module()
class RankProbe(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch):
        if runner.rank == 1:
            for sample in data_batch["data_samples"]:
                sample.gt_instances = sample.gt_instances[:0]

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        self.losses = {name: value.item() for name, value in outputs.items()}

    def after_train(self, runner):
        records = runner.train_dataloader.dataset.shots.records
        state = {
            "losses": self.losses,
            "backend": torch.distributed.get_backend(),
            "parameters": {k: v.cpu() for k, v in runner.detector.named_parameters()},
            "shots": [(record.path, record.boxes.tolist()) for record in records],
        }
        torch.save(state, f"{runner.work_dir}/rank{runner.rank}.pt")
