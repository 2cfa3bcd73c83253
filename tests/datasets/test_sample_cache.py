import pytest
import torch
from helpers import ROOT, build_rcnn_options

from mmsmile.config.loading import load_config
from mmsmile.config.resolve import resolve_config
from mmsmile.datasets import sample_cache
from mmsmile.engine.runner.runner import FewShotRunner


def build_loader(scenes, tmp_path, **options):
    options = build_rcnn_options(scenes, tmp_path) | {"train_dataloader.num_workers": 1} | options
    cfg = resolve_config(load_config(ROOT / "configs/fsce/r101_voc_10shot.py", options))
    return FewShotRunner.from_cfg(cfg).train_dataloader


def collect_variants(loader):
    samples = [loader.dataset[3, seed] for seed in range(12)]
    return {
        (sample["inputs"].numpy().tobytes(), str(sample["data_samples"].gt_instances.bboxes))
        for sample in samples
    }


@pytest.mark.parametrize("max_bytes", [0, 2**30])
def test_cached_variants_match_the_uncached_pipeline(scenes, tmp_path, monkeypatch, max_bytes):
    monkeypatch.setattr(sample_cache, "MAX_CACHE_BYTES", max_bytes)
    cached = build_loader(scenes, tmp_path)
    uncached = build_loader(scenes, tmp_path, **{"train_dataloader.dataset.recur": False})
    assert collect_variants(cached) == collect_variants(uncached)
    assert len(collect_variants(cached)) == 2
    assert cached.num_workers == (0 if max_bytes else 1)
    samples = [cached.dataset[3, seed] for seed in range(12)]
    first_digest = samples[0]["data_samples"].pixels_digest
    for sample in samples:
        has_same_digest = sample["data_samples"].pixels_digest == first_digest
        assert has_same_digest == torch.equal(sample["inputs"], samples[0]["inputs"])


@pytest.mark.parametrize("key", ["augment.smallest_scale", "augment.smallest_crop"])
def test_random_scale_or_crop_disables_the_cache(scenes, tmp_path, key):
    loader = build_loader(scenes, tmp_path, **{key: 0.4})
    assert loader.dataset.sample_cache is None
    assert "pixels_digest" not in loader.dataset[0]["data_samples"]
