"""LabelMe's JSON format. `format.LabelMeFormat` is the entry point."""
