import pytest
import torch
from torch import nn

from mmsmile.models import FrozenDINOv2
from mmsmile.models.feature_cache.cache import FeatureCache
from mmsmile.models.feature_cache.stores import GIGABYTE
from mmsmile.utils.tensor_hash import digest_tensors

ENTRY_SIZE_GB = 64 * 4 / GIGABYTE


@pytest.fixture
def module():
    return nn.Linear(4, 64).requires_grad_(False)


def fetch_output(cache, module, inputs):
    entries = cache.fetch_entries(
        module, [digest_tensors("", inputs)], lambda _: [module(inputs)], inputs.device
    )
    return entries[0][0]


def assert_cached_outputs_match(cache, module, input_count):
    for value in range(input_count):
        inputs = torch.full([4], float(value), device=module.weight.device)
        assert torch.equal(fetch_output(cache, module, inputs), module(inputs))


def test_entries_overflow_from_memory_to_disk_to_recomputation(module, device, tmp_path):
    cache = FeatureCache(
        memory_gb=2 * ENTRY_SIZE_GB, disk_gb=3 * ENTRY_SIZE_GB, spill_directory=str(tmp_path)
    )
    for expected_miss_count in (7, 9):
        assert_cached_outputs_match(cache, module.to(device), 7)
        assert cache.miss_count == expected_miss_count
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("use_directory", [False, True])
def test_disk_entry_preserves_shapes_and_dtypes(module, use_directory, tmp_path):
    entry = [torch.rand(3, 5).bfloat16().T, torch.zeros(0, 4), torch.arange(3), torch.zeros(0)]
    cache = FeatureCache(memory_gb=0, folder=str(tmp_path) if use_directory else None)
    for _ in range(2):
        actual = cache.fetch_entries(module, ["one"], lambda _: entry, torch.device("cpu"))
        torch.testing.assert_close(actual, [entry], rtol=0, atol=0)
    assert cache.miss_count == 1


@pytest.mark.cuda
def test_gpu_share_stores_entries_on_gpu(module):
    cache = FeatureCache(gpu_share=0.01, use_gpu=True)
    for _ in range(2):
        assert_cached_outputs_match(cache, module.cuda(), 3)
    assert cache.miss_count == 3
    assert all(entry[0].is_cuda for entry in cache.memory._entries.values())


def test_key_depends_on_weights_precision_input_and_settings(module):
    cache = FeatureCache()
    assert_cached_outputs_match(cache, module, 1)
    module.bias.add_(1)
    assert_cached_outputs_match(cache, module, 1)
    module.load_state_dict(nn.Linear(4, 64).state_dict())
    assert_cached_outputs_match(cache, module, 1)
    with torch.autocast("cpu"):
        assert_cached_outputs_match(cache, module, 1)
    assert fetch_output(cache, module, torch.zeros(1, 4)).shape == (1, 64)
    for activation in (nn.LeakyReLU(0.1), nn.LeakyReLU(0.2), nn.Tanh()):
        assert torch.equal(
            fetch_output(cache, activation, -torch.ones(1)), activation(-torch.ones(1))
        )
    assert cache.miss_count == 8


def test_encoders_with_different_depths_have_different_keys():
    first_encoder, second_encoder = (
        FrozenDINOv2("dinov2_s", [depth / 12, 3 / 12]) for depth in (1, 2)
    )
    second_encoder.load_state_dict(first_encoder.state_dict())
    cache = FeatureCache()
    image = torch.zeros(3, 14, 14, dtype=torch.uint8)
    fetch_output(cache, first_encoder, image)
    assert torch.equal(fetch_output(cache, second_encoder, image), second_encoder(image))
    assert cache.miss_count == 2


def test_unwritable_directory_warns_once_and_recomputes(module, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert_cached_outputs_match(FeatureCache(folder=str(tmp_path / "file/features")), module, 2)
    assert caplog.text.count("cannot be saved") == 1


def test_shared_directory_recomputes_only_corrupt_entry(module, tmp_path):
    assert_cached_outputs_match(FeatureCache(folder=str(tmp_path)), module, 3)
    corrupt_path = next(tmp_path.iterdir())
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:-9])
    second_cache = FeatureCache(folder=str(tmp_path))
    assert_cached_outputs_match(second_cache, module, 3)
    assert second_cache.miss_count == 1


def test_full_shared_directory_evicts_least_recently_used_entries(module, tmp_path):
    entry = [torch.zeros(1000)]

    def count_misses(*input_keys):
        cache = FeatureCache(disk_gb=3.5 * entry[0].nbytes / GIGABYTE, folder=str(tmp_path))
        cache.fetch_entries(module, input_keys, lambda _: entry, torch.device("cpu"))
        assert len(list(tmp_path.glob("*.features"))) <= 3
        return cache.miss_count

    assert count_misses("a", "b", "c") == 3
    assert count_misses("a") == 0
    assert count_misses("d", "d") == 1
    assert count_misses("a", "c", "d") == 0
    # A run that exceeds the capacity keeps its first three entries, instead of thrashing.
    assert count_misses(*"vwxyz", *"vwxyz") == 7
