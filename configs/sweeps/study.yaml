# Compares SMILe, at its defaults, with its baselines on split 1's test images.
# See docs/advanced_guides/study.md.
config: agcm_smile/dinov2_s_voc_10shot.py
splits: [1]
seeds: 3
earlier_options: &short
  task.metric: voc07
  image_size: [392, 392]
  model.test_cfg.rpn.max_per_img: 100
  feature_cache.disk_gb: 40
  schedule.steps: 2000
options:
  <<: *short
  augment.views: 2
  schedule.steps: 450
rows:
  # Five of the ten seeds are also scored during training.
  - name: Plain
    config: &plain imted/dinov2_s_voc_{shots}shot.py
    shots: [10]
    seeds: 5
    options: &curve {train_cfg.val_interval: 75}
  - name: SMILe
    config: &smile fsce_smile/dinov2_s_voc_{shots}shot.py
    baseline: Plain
    shots: [10]
    seeds: 5
    options: *curve
  - {name: Plain, config: *plain, shots: [10], seeds: [5, 6, 7, 8, 9]}
  - {name: SMILe, config: *smile, baseline: Plain, shots: [10], seeds: [5, 6, 7, 8, 9]}
  - {name: Plain, config: *plain, shots: [1, 5], seeds: 5}
  - {name: SMILe, config: *smile, baseline: Plain, shots: [1, 5], seeds: 5}

  - {name: AGCM, config: agcm/dinov2_s_voc_10shot.py}
  - {name: AGCM + SMILe, baseline: AGCM}
  - {name: FSCE, config: fsce/dinov2_s_voc_10shot.py}
  # SMILe replaces any contrastive loss, so these are three of the runs above.
  - {name: FSCE + SMILe, config: *smile, baseline: FSCE, shots: [10], options: *curve}
  - {name: PDC, config: pdc/dinov2_s_voc_10shot.py}
  - {name: PDC + SMILe, config: pdc_smile/dinov2_s_voc_10shot.py, baseline: PDC}
  - name: DiGeo
    config: digeo/dinov2_s_voc_10shot.py
    earlier_options: &shorter {schedule.steps: 1000}
  - name: DiGeo + SMILe
    config: digeo_smile/dinov2_s_voc_10shot.py
    baseline: DiGeo
    earlier_options: *shorter

  # A single term keeps its weight from the full loss.
  - name: AGCM + intra
    baseline: AGCM
    options: {model.roi_head.comb_head.loss.eta: 0, model.roi_head.comb_head.loss.loss_weight: 0.25}
  - name: AGCM + inter
    baseline: AGCM
    options: {model.roi_head.comb_head.loss.eta: 1, model.roi_head.comb_head.loss.loss_weight: 0.25}
  - {name: AGCM + SMILe, baseline: AGCM, grid: {model.roi_head.comb_head.loss.kernel: [euclidean, rbf]}}
  - {name: AGCM + SMILe, baseline: AGCM, grid: {model.roi_head.comb_head.loss.eta: [0, 0.2, 0.8, 1]}}
  - name: AGCM + graph cut
    baseline: AGCM
    options: {model.roi_head.comb_head.loss.intra: gc, model.roi_head.comb_head.loss.inter: gcmi}
    grid: {model.roi_head.comb_head.loss.lam: [0.5, 0.7, 1, 1.2, 1.5]}
