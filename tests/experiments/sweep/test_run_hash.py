import re
from configparser import ConfigParser

from helpers import ROOT

from mmsmile.experiments.sweep.run_hash import HASHED_PACKAGES


def test_the_code_hash_covers_every_layer_from_engine_down_except_visualization():
    """The layers are those of the import contract, which must list every package."""
    setup_cfg = ConfigParser()
    setup_cfg.read(ROOT / "setup.cfg", encoding="utf-8")
    contract = setup_cfg["importlinter:contract:layers"]
    assert contract.getboolean("exhaustive")
    packages = re.findall(r"\w+", contract["layers"])
    expected = set(packages[packages.index("engine") :]) - {"visualization"}
    assert sorted(HASHED_PACKAGES) == sorted(expected)


def test_every_hashed_package_exists():
    for name in HASHED_PACKAGES:
        assert (ROOT / "mmsmile" / name / "__init__.py").is_file(), name
