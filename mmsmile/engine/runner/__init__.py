"""The runner, with its training loop, data loaders, checkpoint state and process group."""
