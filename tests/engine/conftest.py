import pytest
from helpers import BASE_CONFIG, build_quick_options


@pytest.fixture
def train_tiny_model(scenes, tmp_path):
    """Train the demo's base stage in `tmp_path / name`, with one step of two images per epoch."""
    from mmsmile.config.loading import load_config
    from mmsmile.engine.training import train

    def run_training(name="run", epochs=1, options=None, config=BASE_CONFIG, **kwargs):
        defaults = build_quick_options(scenes, tmp_path, epochs) | {
            "work_dir": str(tmp_path / name),
            "train_dataloader.batch_size": 2,
            "train_dataloader.num_batch_per_epoch": 1,
            "param_scheduler": None,
        }
        return train(load_config(config, defaults | (options or {})), **kwargs)

    return run_training
