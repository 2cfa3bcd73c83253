"""CVAT's XML format, version 1.1. `format.CvatFormat` is the entry point."""
