"""MMEngine hooks. `register_all_modules` imports every module of this package."""
