# Released with AGCM's recipe, for every split and number of shots.
_base_ = "agcm_smile_voc.py"

frozen = ["backbone"]
model = dict(roi_head=dict(classifier=dict(_delete_=True, type="CosineClassifier", scale=20)))
