"""Registration of mmsmile's types in MMDetection's registries."""

from functools import cache
from importlib import import_module
from pkgutil import walk_packages

from mmsmile.utils.garbage_collection import disable_gc

# Imported by name, because they are higher layers. The models come first: they install the
# adapter without which MMDetection's own modules cannot be imported.
REGISTERING_PACKAGES = (
    "mmsmile.models",
    "mmsmile.datasets",
    "mmsmile.evaluation.metrics",
    "mmsmile.engine.hooks",
    "mmsmile.engine.optimizers",
    "mmsmile.engine.runner",
)


@cache
@disable_gc()
def register_all_modules() -> None:
    """Import every module of `REGISTERING_PACKAGES`, so that configs can name their types.

    Only the first call has an effect.
    """
    for package_name in REGISTERING_PACKAGES:
        package = import_module(package_name)
        for module in walk_packages(package.__path__, f"{package_name}."):
            import_module(module.name)
