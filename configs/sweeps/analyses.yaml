# The paper's plots: forgetting, convergence, confusion and detections side by side.
splits: [1]
shots: [10]
seeds: 10
options: {train_cfg.val_interval: 500}
rows:
  - {name: AGCM, config: agcm/r101_voc_10shot.py}
  - {name: AGCM + SMILe, config: agcm_smile/r101_voc_10shot.py, baseline: AGCM}
  - {name: DiGeo, config: digeo/r101_voc_10shot.py}
  - {name: DiGeo + SMILe, config: digeo_smile/r101_voc_10shot.py, baseline: DiGeo}
