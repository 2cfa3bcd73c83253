_base_ = ["digeo_coco.py", "../smile.py"]

model = _base_.pop("smile")
frozen = ["backbone", "neck"]
