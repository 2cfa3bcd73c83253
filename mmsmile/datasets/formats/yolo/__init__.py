"""The YOLO text format. `format.YoloFormat` is the entry point."""
