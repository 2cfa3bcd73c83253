import subprocess
import sys

from helpers import ROOT

# A fresh process is needed, because other tests have already imported the registering modules.
SCRIPT = """
from mmdet.registry import HOOKS, METRICS, MODELS, TRANSFORMS

from mmsmile.utils.setup_env import register_all_modules

registries = {
    "BaseModelLabelsHook": HOOKS,
    "LoadLabelledImage": TRANSFORMS,
    "TaskMetric": METRICS,
    "SMILeLoss": MODELS,
}
for name, registry in registries.items():
    assert name not in registry.module_dict, f"{name} is registered before the call"

register_all_modules()
for name, registry in registries.items():
    assert name in registry.module_dict, f"{name} is not registered"

expected = [dict(registry.module_dict) for registry in registries.values()]
register_all_modules()
# The function is idempotent without its cache, too.
register_all_modules.cache_clear()
register_all_modules()
assert [registry.module_dict for registry in registries.values()] == expected
"""


def test_register_all_modules_fills_the_registries_and_is_idempotent():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
