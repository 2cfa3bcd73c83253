# The paper's ablation of the two terms. A single term keeps its weight from the full loss.
splits: [1]
shots: [10]
seeds: 10
rows:
  - {name: FSCE, config: fsce/r101_voc_10shot.py}
  - {name: FSCE + SMILe, config: fsce_smile/r101_voc_10shot.py, baseline: FSCE}
  - name: FSCE + intra
    config: fsce_smile/r101_voc_10shot.py
    baseline: FSCE
    options: {model.roi_head.comb_head.loss.eta: 0, model.roi_head.comb_head.loss.loss_weight: 0.25}
  - name: FSCE + inter
    config: fsce_smile/r101_voc_10shot.py
    baseline: FSCE
    options: {model.roi_head.comb_head.loss.eta: 1, model.roi_head.comb_head.loss.loss_weight: 0.25}
  - {name: AGCM, config: agcm/r101_voc_10shot.py}
  - {name: AGCM + SMILe, config: agcm_smile/r101_voc_10shot.py, baseline: AGCM}
  - name: AGCM + intra
    config: agcm_smile/r101_voc_10shot.py
    baseline: AGCM
    options: {model.roi_head.comb_head.loss.eta: 0, model.roi_head.comb_head.loss.loss_weight: 0.25}
  - name: AGCM + inter
    config: agcm_smile/r101_voc_10shot.py
    baseline: AGCM
    options: {model.roi_head.comb_head.loss.eta: 1, model.roi_head.comb_head.loss.loss_weight: 0.25}
  - {name: DiGeo, config: digeo/r101_voc_10shot.py}
  - {name: DiGeo + SMILe, config: digeo_smile/r101_voc_10shot.py, baseline: DiGeo}
  - name: DiGeo + intra
    config: digeo_smile/r101_voc_10shot.py
    baseline: DiGeo
    options: {model.roi_head.comb_head.loss.eta: 0, model.roi_head.comb_head.loss.loss_weight: 0.25}
  - name: DiGeo + inter
    config: digeo_smile/r101_voc_10shot.py
    baseline: DiGeo
    options: {model.roi_head.comb_head.loss.eta: 1, model.roi_head.comb_head.loss.loss_weight: 0.25}
