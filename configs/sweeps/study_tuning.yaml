# Tunes SMILe's unspecified settings on a validation set of split 2.
# See docs/advanced_guides/study.md.
config: fsce_smile/dinov2_s_voc_10shot.py
baseline: Plain
splits: [2]
seeds: 3
earlier_options: &short
  task.metric: voc07
  image_size: [392, 392]
  model.test_cfg.rpn.max_per_img: 100
  feature_cache.disk_gb: 40
  schedule.steps: 2000
options:
  <<: *short
  task.data_root: work_dirs/held_out
  task.train_data: train.json
  task.test_data: val.json
  augment.views: 2
  schedule.steps: 150
rows:
  - {name: Plain, config: &plain imted/dinov2_s_voc_10shot.py}
  - {name: "Plain, half the rate", config: *plain, options: {optim_wrapper.optimizer.lr: 0.0005}}
  - {name: "Plain, twice the rate", config: *plain, options: {optim_wrapper.optimizer.lr: 0.002}}
  - {name: "Plain, four times the rate", config: *plain, options: {optim_wrapper.optimizer.lr: 0.004}}
  - {name: "Plain, eight times the rate", config: *plain, options: {optim_wrapper.optimizer.lr: 0.008}}
  - {name: SMILe}
  - name: SMILe, four times the rate
    baseline: Plain, four times the rate
    options: {optim_wrapper.optimizer.lr: 0.004}
  - {name: "SMILe, w = 4", options: &strong {model.roi_head.comb_head.loss.loss_weight: 4}}
  - {name: "SMILe, w = 4, τ = 0", options: {<<: *strong, model.roi_head.comb_head.loss.temperature: 0}}
  - {name: "SMILe, w = 4, IoU 0.7", options: {<<: *strong, model.roi_head.comb_head.iou_threshold: 0.7}}
  - name: "SMILe, w = 4, background"
    options: {<<: *strong, model.roi_head.comb_head.with_background: true}
  - name: "SMILe, w = 4, memory"
    options:
      <<: *strong
      model.roi_head.comb_head.others: {per_class: 8, num_classes: $task.num_classes}
  - name: "SMILe, w = 4, attraction"
    options: {<<: *strong, model.roi_head.comb_head.loss.attraction: 0.5}
  - name: "SMILe, w = 4, no projection"
    options: &bare {<<: *strong, model.roi_head.comb_head.embed_channels: null}
  - name: "SMILe, w = 4, no projection, attraction"
    options: {<<: *bare, model.roi_head.comb_head.loss.attraction: 0.5}
  - {name: "Plain, 450 steps", config: *plain, options: &long {schedule.steps: 450}}
  - name: Plain, 450 steps, twice the rate
    config: *plain
    options: &long_and_fast {<<: *long, optim_wrapper.optimizer.lr: 0.002}
  - {name: "SMILe, 450 steps", baseline: "Plain, 450 steps", options: *long}
  - name: SMILe, 450 steps, twice the rate
    baseline: Plain, 450 steps, twice the rate
    options: *long_and_fast
