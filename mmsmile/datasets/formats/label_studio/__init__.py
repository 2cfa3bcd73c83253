"""Label Studio's JSON and JSON-MIN formats. `format.LabelStudioFormat` is the entry point."""
