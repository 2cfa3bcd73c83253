#!/usr/bin/env bash
# Checks that each Faster R-CNN method can overfit real images. Trains all its stages on two boxes
# of each VOC class, with a ResNet-18 in two processes, and evaluates it on the same boxes.
# Usage: fit_methods.sh VOC_DIRECTORY [METHOD...]
set -euo pipefail
voc=$1
work_root=work_dirs/fit_methods
shift
[ $# -gt 0 ] || set -- tfa fsce fsce_smile agcm agcm_smile digeo digeo_smile

mmsmile shots "$voc" --shots 2 --out $work_root/boxes.json
task=(task.backbone=resnet18 task.shots=2 task.work_root=$work_root task.data_root=$work_root
  task.train_data=boxes.json task.test_data=boxes.json)
small=(image_size=256,192 pyramid_channels=64 model.train_cfg.rcnn.sampler.num=64
  model.train_cfg.rpn_proposal.nms_pre=200 model.train_cfg.rpn_proposal.max_per_img=200
  model.test_cfg.rpn.max_per_img=200 train_dataloader.num_workers=0
  train_dataloader.total_batch_size=4 augment.smallest_scale=1.0 schedule.warmup=50)
first=(schedule.steps=400 'schedule.drops=[320]')
last=(schedule.steps=300 'schedule.drops=[240]' schedule.gamma=0.1)

for method in "$@"; do
  config=configs/$method/r101_voc_10shot.py
  tools/dist_train.sh "$config" 2 --all-stages --amp \
    --earlier-options "${small[@]}" "${first[@]}" --cfg-options "${task[@]}" "${small[@]}" "${last[@]}"
  mmsmile test "$config" $work_root/"$method"/r101_voc_10shot/*/final.pth --work-dir $work_root/"$method" \
    --cfg-options "${task[@]}" "${small[@]}"
done

# Each must reach AP50 70 on the base classes and, but for TFA with its frozen features, on the novel.
python - $work_root "$@" <<'END'
import json, sys

passed = True
for method in sys.argv[2:]:
    results = json.load(open(f"{sys.argv[1]}/{method}/results.json"))
    print(f"{method:12} base AP50 {results['bAP50']:5.1f}   novel AP50 {results['nAP50']:5.1f}")
    passed &= results["bAP50"] >= 70 and (results["nAP50"] >= 70 or method == "tfa")
sys.exit(not passed)
END
