"""The files of the VOC and COCO few-shot benchmarks. Nothing here imports torch."""
