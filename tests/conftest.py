import os
from pathlib import Path

import pytest
from helpers import BASE_CONFIG, FEW_SHOT_CONFIG, build_quick_options
from hypothesis import settings

from mmsmile.utils.garbage_collection import accelerate_imports

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    # The runner takes a GPU if it sees one, and several tests compare CPU runs bit for bit.
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with accelerate_imports():
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU: run `make test-cuda` on a machine with one")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Runs a test on each device, so that the CUDA tests' own code is tried everywhere."""
    import torch

    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("the GPU is visible")
    return request.param


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("MMSMILE_TEST_DATA")
    if not directory:
        pytest.skip("set MMSMILE_TEST_DATA to run the tests on real data and pretrained weights")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    from mmsmile.datasets.synthetic import write_synthetic_dataset

    directory = tmp_path_factory.mktemp("scenes")
    write_synthetic_dataset(directory, train_count=32, test_count=7, seed=1)
    return directory


@pytest.fixture(scope="session")
def base_model(scenes, tmp_path_factory):
    """The demo's base model, trained just enough to detect something."""
    from mmsmile.config.loading import load_config
    from mmsmile.engine.training import train

    options = build_quick_options(scenes, tmp_path_factory.mktemp("runs"), epochs=20)
    return train(load_config(BASE_CONFIG, options | {"param_scheduler": None}))


@pytest.fixture(scope="session")
def tuned_model(scenes, base_model):
    """Fine-tuned on seed 3's shots, from the base model that it finds by convention."""
    from mmsmile.config.loading import load_config
    from mmsmile.engine.training import train

    options = build_quick_options(scenes, base_model.parents[3], epochs=4)
    return train(load_config(FEW_SHOT_CONFIG, options | {"task.seed": 3}))
