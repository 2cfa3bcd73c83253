# The paper's ablation of the set functions: facility location (SMILe) against graph cut.
splits: [1]
shots: [10]
seeds: 10
rows:
  - {name: FSCE, config: fsce/r101_voc_10shot.py}
  - {name: FSCE + SMILe, config: fsce_smile/r101_voc_10shot.py, baseline: FSCE}
  - name: FSCE + graph cut
    config: fsce_smile/r101_voc_10shot.py
    baseline: FSCE
    options: {model.roi_head.comb_head.loss.intra: gc, model.roi_head.comb_head.loss.inter: gcmi}
  - {name: DiGeo, config: digeo/r101_voc_10shot.py}
  - {name: DiGeo + SMILe, config: digeo_smile/r101_voc_10shot.py, baseline: DiGeo}
  - name: DiGeo + graph cut
    config: digeo_smile/r101_voc_10shot.py
    baseline: DiGeo
    options: {model.roi_head.comb_head.loss.intra: gc, model.roi_head.comb_head.loss.inter: gcmi}
