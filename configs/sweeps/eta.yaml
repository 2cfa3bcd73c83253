# The paper's ablation of η, the weight of the inter-class term.
splits: [1]
shots: [10]
seeds: 10
rows:
  - {name: AGCM, config: agcm/r101_voc_10shot.py}
  - name: AGCM + SMILe
    config: agcm_smile/r101_voc_10shot.py
    baseline: AGCM
    grid: {model.roi_head.comb_head.loss.eta: [0, 0.2, 0.5, 0.8, 1]}
