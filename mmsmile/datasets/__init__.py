"""Tasks, annotation formats, datasets, transforms and samplers."""
