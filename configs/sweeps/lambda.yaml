# The paper's ablation of λ, with graph cut.
splits: [1]
shots: [10]
seeds: 10
rows:
  - {name: AGCM, config: agcm/r101_voc_10shot.py}
  - name: AGCM + graph cut
    config: agcm_smile/r101_voc_10shot.py
    baseline: AGCM
    options: {model.roi_head.comb_head.loss.intra: gc, model.roi_head.comb_head.loss.inter: gcmi}
    grid: {model.roi_head.comb_head.loss.lam: [0.5, 0.7, 1, 1.2, 1.5]}
