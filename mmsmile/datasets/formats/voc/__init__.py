"""The PASCAL VOC XML format. `format.VocFormat` is the entry point."""
