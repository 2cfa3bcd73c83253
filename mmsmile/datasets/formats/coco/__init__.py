"""The COCO JSON format. `format.CocoFormat` is the entry point."""
