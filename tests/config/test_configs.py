"""The built-in configs, and config loading and resolution."""

import math
import re
from pathlib import Path

import pytest
import torch
from helpers import METHODS, ROOT
from model_helpers import build_model

from mmsmile.config.build import build_detector
from mmsmile.config.loading import load_config
from mmsmile.config.options import parse_options
from mmsmile.config.resolve import resolve_config
from mmsmile.config.warmup import resolve_warmup
from mmsmile.utils.errors import UserError

CONFIG_ROOT = ROOT / "configs"
ALL_CONFIGS = sorted(str(path.relative_to(CONFIG_ROOT)) for path in CONFIG_ROOT.glob("[!_]*/*.py"))
BENCHMARK_CONFIGS = [
    config for config in ALL_CONFIGS if not config.startswith(("arl", "demo", "fit"))
]
VOC_CONFIG = "pdc_smile/vit_b_voc_10shot.py"


def load_resolved_config(config, options=None):
    return resolve_config(load_config(config, options))


def assert_warmup_ends_before_first_milestone(cfg, image_count=None):
    """Check 1, 4 and 8 processes, with a lower bound on the number of training images."""
    if image_count is None and cfg.task.get("shots"):
        # The official lists of both benchmarks have more than one image per three boxes.
        image_count = len(cfg.task.base_classes + cfg.task.novel_classes) * cfg.task.shots // 3
    # The smallest base set in the docs is that of the VOC07-subset.
    image_count = image_count or 2000
    for process_count in (1, 4, 8):
        batch_size = cfg.train_dataloader.get("batch_size", 1) * process_count
        epoch_length = math.ceil(image_count / batch_size)
        max_iters = cfg.train_cfg.get("max_iters") or cfg.train_cfg.max_epochs * epoch_length
        schedulers = resolve_warmup(cfg.param_scheduler or [], epoch_length, max_iters)
        warmup_steps = sum(
            scheduler["end"] for scheduler in schedulers if scheduler["type"] == "LinearLR"
        )
        unit = 1 if "max_iters" in cfg.train_cfg else epoch_length
        milestones = [
            unit * milestone
            for scheduler in schedulers
            for milestone in scheduler.get("milestones", [])
        ]
        assert warmup_steps < min([max_iters, *milestones]), process_count


@pytest.mark.parametrize(
    ("config", "image_count"),
    [("demo/tiny_scenes_base.py", 1000), ("demo/tiny_scenes_10shot.py", 45)],
)
def test_demo_warmups_end_before_the_first_milestone(config, image_count):
    assert_warmup_ends_before_first_milestone(load_resolved_config(config), image_count)


def test_fit_and_classification_warmups_end_before_training_does():
    for path in [*CONFIG_ROOT.glob("fit/*.py"), *CONFIG_ROOT.glob("arl/*omniglot_1shot.py")]:
        schedule = load_config(path).schedule
        assert schedule.get("warmup", 0) < schedule.steps


@pytest.mark.parametrize(
    ("config", "options", "epoch_length", "expected"),
    [
        (VOC_CONFIG, {}, 3, 121),  # 20 images on 4 GPUs: 81 * 3 // 2
        (VOC_CONFIG, {}, 100, 500),
        (VOC_CONFIG, {"train_cfg.max_epochs": 10}, 3, 15),
        (VOC_CONFIG, {"train_cfg.max_epochs": 1, "param_scheduler.0.end": 5}, 3, 5),
        ("pdc/vit_t_voc_10shot.py", {}, 25, 50),  # at least 100 images on one process
    ],
)
def test_warmup_length(config, options, epoch_length, expected):
    cfg = load_resolved_config(config, options)
    max_iters = cfg.train_cfg.max_epochs * epoch_length
    assert resolve_warmup(cfg.param_scheduler, epoch_length, max_iters)[0]["end"] == expected


def test_every_method_and_benchmark_setting_has_a_config():
    settings = ["voc_base", "voc_1shot", "voc_5shot", "voc_10shot"]
    settings += ["coco_base", "coco_10shot", "coco_30shot"]
    methods = [f"{method}/vit_b" for method in ("imted", "pdc", "pdc_smile")]
    methods += [f"{method}/r101" for method in (*METHODS, "tfa_fc")]
    assert {f"{method}_{setting}.py" for method in methods for setting in settings} <= set(
        BENCHMARK_CONFIGS
    )


# method -> few-shot classifier, embedding loss on VOC, and (length, milestones, lr) on VOC
METHOD_SETTINGS = {
    "tfa": ("CosineClassifier", None, None),
    "tfa_fc": ("Linear", None, None),
    "fsce": ("CosineClassifier", "ContrastiveLoss", (12000, [6400, 10400], 0.01)),
    "agcm": ("CosineMarginClassifier", "ContrastiveLoss", (6000, [3200, 5200], 0.01)),
    "digeo": ("ETFClassifier", None, (15000, [9000, 12000], 0.05)),
    "imted": ("Linear", None, (108, [81, 99], 1e-4)),
    "pdc": ("Linear", "ContrastiveLoss", (108, [81, 99], 1e-4)),
}


@pytest.mark.parametrize("config", BENCHMARK_CONFIGS)
def test_a_config_matches_its_file_name_and_builds(config):
    pattern = r"(\w+)/(r101|vit_.|dinov2_s)_(voc|coco)_(base|novel|(\d+)shot).py"
    method, backbone, benchmark, stage, shots = re.fullmatch(pattern, config).groups()
    base_method = method.removesuffix("_smile")
    cfg = load_resolved_config(config)
    assert cfg.task.benchmark == benchmark
    assert resolve_config(cfg).to_dict() == cfg.to_dict()
    assert_warmup_ends_before_first_milestone(cfg)
    with torch.device("meta"):
        model = build_model(config)
    head = model.roi_head
    base_count, novel_count = {"voc": (15, 5), "coco": (60, 20)}[benchmark]
    class_count = base_count + novel_count
    if stage == "novel":
        class_count = novel_count
    elif stage == "base" and base_method != "digeo":
        class_count = base_count
    assert head.bbox_head.fc_cls.out_features == class_count + 1
    if backbone == "r101":
        assert (model.backbone.depth, model.backbone.style) == (101, "caffe")
    elif backbone != "dinov2_s":
        assert (head.bbox_roi_extractor.modulator is not None) == (base_method == "imted")
    assert (head.extra_proposals is not None) == bool(shots and base_method == "pdc")
    assert (head.teacher is not None) == bool(shots and base_method == "digeo")
    if not shots:
        assert head.comb_head is None
        return

    assert cfg.task.shots == int(shots)
    classifier, loss, schedule = METHOD_SETTINGS[base_method]
    if method != base_method:
        loss = "SMILeLoss"
    elif benchmark != "voc" and base_method != "pdc":
        loss = None
    if backbone == "dinov2_s" and classifier == "Linear":
        classifier = "CosineClassifier"
    assert type(head.bbox_head.fc_cls).__name__.removeprefix("CpuAware") == classifier
    assert (head.comb_head and type(head.comb_head.loss_comb).__name__) == loss
    base_cfg = load_resolved_config(
        f"{method}/{backbone}_{benchmark}_base.py", {"task.shots": int(shots)}
    )
    assert Path(cfg.load_from) == Path(base_cfg.work_dir, "final.pth")
    if schedule and backbone in ("r101", "vit_b"):
        length = cfg.train_cfg.get("max_iters") or cfg.train_cfg.max_epochs
        milestones = cfg.param_scheduler[1].milestones
        assert (length, milestones, cfg.optim_wrapper.optimizer.lr) == schedule


@pytest.mark.parametrize(
    ("recipe", "split", "shots", "expected"),
    [
        ("tfa_voc", 2, 5, (20000, [17500], 0.005, 4)),
        ("tfa_coco", None, 10, (160000, [144000], 0.001, 4)),
        ("fsce_voc", 1, 1, (6000, [3500], 0.001, 4)),
        ("fsce_voc", 3, 5, (12000, [8000, 10000], 0.001, 1)),
        ("fsce_coco", None, 30, (40000, [30000], 0.001, 1)),
        ("agcm_voc", 2, 1, (15000, [8000, 13000], 0.001, 2)),
        ("agcm_coco", None, 10, (30000, [20000], 0.001, 1)),
        ("digeo_voc", 2, 5, (20000, [12000, 16000], 0.04, 3)),
        ("fsce_smile_voc", 1, 1, (15000, [8000, 13000], 0.001, 1)),
        ("agcm_smile_voc", 3, 5, (15000, [8000, 13000], 0.001, 2)),
        ("digeo_smile_voc", 3, 10, (20000, [12000, 16000], 0.04, 3)),
        ("digeo_smile_coco", None, 30, (110000, [85000, 100000], 0.02, 2)),
        ("digeo_coco", None, 10, (110000, [85000, 100000], 0.02, 3)),
    ],
)
def test_released_recipes_have_the_published_schedules(recipe, split, shots, expected):
    cfg = load_resolved_config(
        f"_base_/released/{recipe}.py", {"task.split": split, "task.shots": shots}
    )
    steps = cfg.train_cfg.max_iters
    milestones = cfg.param_scheduler[-1].milestones
    assert_warmup_ends_before_first_milestone(cfg)
    assert (steps, milestones, cfg.optim_wrapper.optimizer.lr, len(cfg["frozen"])) == expected
    assert (cfg.train_dataloader.total_batch_size, cfg.image_size) == (16, (1333, 800))
    with torch.device("meta"):
        head = build_detector(cfg.model).roi_head
    assert type(head.bbox_head.fc_cls).__name__ == METHOD_SETTINGS[recipe.split("_")[0]][0]
    assert ("smile" in recipe) == bool(head.comb_head and hasattr(head.comb_head.loss_comb, "eta"))


@pytest.mark.parametrize(
    ("method", "split", "shots", "expected"),
    [
        ("tfa", 1, 1, (4000, [3000], 0.001, 0)),
        ("tfa", 1, 3, (12000, [11000], 0.001, 10)),
        ("tfa", 2, 3, (12000, [10500], 0.005, 0)),
        ("tfa", 2, 10, (40000, [35000], 0.005, 0)),
        ("tfa", 3, 2, (8000, [7000], 0.001, 0)),
        ("tfa", 3, 10, (40000, [36000], 0.001, 10)),
        ("tfa_fc", 1, 10, (40000, [35000], 0.001, 0)),
        ("tfa_fc", 2, 1, (4000, [3500], 0.005, 0)),
    ],
)
def test_tfa_schedules_equal_the_released_configs(method, split, shots, expected):
    cfg = load_resolved_config(
        f"{method}/r101_voc_10shot.py", {"task.split": split, "task.shots": shots}
    )
    schedule = cfg.schedule
    actual = schedule.steps, schedule.drops, cfg.optim_wrapper.optimizer.lr, schedule.warmup
    assert actual == expected


def test_lookup_tables_select_by_split_and_shots():
    options = {"task.split": 2, "task.shots": 3}
    model = load_resolved_config("fsce/r101_voc_10shot.py", options).model
    head = model.roi_head.comb_head
    assert (head.loss.loss_weight, head.iou_threshold, head.halve_at) == (0.3, 0.5, [4 / 9, 7 / 9])
    assert model.train_cfg.rcnn.assigner.pos_iou_thr == 0.4
    digeo = load_resolved_config("digeo/r101_voc_10shot.py", options)
    assert digeo.model.roi_head.classifier.background_count == 5000
    assert "voc_split2_3shot_seed0" in digeo.load_from
    with pytest.raises(UserError, match="cannot be partially overridden"):
        load_resolved_config("fsce/r101_voc_10shot.py", {"fsce_voc.contrast_weight": 1})


def test_task_backbone_sets_the_model_and_the_base_checkpoint():
    options = {"task.backbone": "resnet18"}
    assert (
        "/resnet18_voc_split1/"
        in load_resolved_config("fsce/r101_voc_10shot.py", options).load_from
    )
    with torch.device("meta"):
        model = build_model("fsce/r101_voc_10shot.py", options)
    assert model.neck.in_channels == [64, 128, 256, 512]


@pytest.mark.parametrize(
    "config", [config for config in BENCHMARK_CONFIGS if re.search("_smile.*shot", config)]
)
def test_a_smile_config_differs_from_its_baseline_only_in_comb_head(config):
    smile_cfg = load_resolved_config(config).to_dict()
    baseline_cfg = load_resolved_config(config.replace("_smile", "")).to_dict()
    actual = smile_cfg["model"]["roi_head"].pop("comb_head", None)
    baseline_cfg["model"]["roi_head"].pop("comb_head", None)
    del smile_cfg["work_dir"], baseline_cfg["work_dir"]
    assert smile_cfg == baseline_cfg
    expected = load_resolved_config(VOC_CONFIG).model.roi_head.comb_head.to_dict()
    expected["loss"]["novel_labels"] = list(range(15, 20) if "voc" in config else range(60, 80))
    assert actual == expected


def test_overrides_propagate_to_dependent_settings():
    cfg = load_resolved_config(
        VOC_CONFIG, {"task.split": 2, "task.seed": 3, "image_size": (320, 256)}
    )
    assert cfg.work_dir == "work_dirs/pdc_smile/vit_b_voc_10shot/voc_split2_10shot_seed3"
    assert cfg.load_from == "work_dirs/pdc/vit_b_voc_base/voc_split2/final.pth"
    assert cfg.model.roi_head.extra_proposals.stds == [0.036111, 0.024807, 0.050466, 0.037804]
    for component in (
        cfg.train_dataloader.dataset,
        cfg.test_dataloader.dataset,
        cfg.test_evaluator,
    ):
        assert (component.task.novel_classes[0], component.task.seed) == ("aeroplane", 3)
    assert cfg.test_dataloader.dataset.pipeline[1].image_size == (320, 256)


def test_custom_classes_set_the_class_count_and_novel_labels():
    options = ["task.benchmark=None", "task.split=None", "task.base_classes=a,b,c"]
    cfg = load_resolved_config(
        VOC_CONFIG, parse_options([*options, "task.novel_classes=potted plant"])
    )
    assert cfg.task.novel_classes == ["potted plant"]
    assert cfg.model.roi_head.bbox_head.num_classes == 4
    assert cfg.model.roi_head.comb_head.loss.novel_labels == [3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.roi_head.bbox_head.num_classes": 80}, "num_classes is 80, but the task gives 20"),
        ({"model.roi_head.comb_head.loss.novel_labels": [1]}, "novel_labels is"),
        ({"test_evaluator.task.split": 2}, "Cannot set test_evaluator.task.split"),
        ({"task.splits": 2}, "Did you mean 'split'"),
        ({"model.test_cfg.rpn.max_per_image": 3}, "Did you mean 'max_per_img'"),
        ({"model.train_cfg.rcnn.sampler.nums": 3}, "Did you mean 'num'"),
        ({"imagesize": 2}, "Did you mean 'image_size'"),
        ({"model.neck.in_channels": "$task.width"}, "reference at model.neck.in_channels"),
    ],
)
def test_conflicting_and_misspelled_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        load_resolved_config(VOC_CONFIG, options)


def test_changing_the_task_of_a_resolved_config_is_rejected():
    cfg = load_resolved_config(VOC_CONFIG)
    cfg.task.seed = 1
    with pytest.raises(UserError, match="but the task gives"):
        resolve_config(cfg)


def test_options_keep_the_spaces_inside_values():
    pairs = ["a=/my  data/x", "b=[red box, blue box]", "c=(3, 4)", "d=1e-4", "e=None"]
    assert list(parse_options(pairs).values()) == [
        "/my  data/x",
        ["red box", "blue box"],
        (3, 4),
        1e-4,
        None,
    ]


def test_only_an_identical_run_shares_the_base_work_dir(tmp_path):
    alias = CONFIG_ROOT / "fsce/r101_voc_base.py"
    (tmp_path / "custom.py").write_text(f"_base_ = {str(alias)!r}\nschedule = dict(steps=10)")
    base_work_dir = load_resolved_config("tfa/r101_voc_base.py").work_dir
    assert load_resolved_config(alias).work_dir == base_work_dir
    assert load_resolved_config(alias, {"task.shot_data": "shots.json"}).work_dir == base_work_dir
    assert load_resolved_config(alias, {"task.train_data": "shots.json"}).work_dir != base_work_dir
    assert load_resolved_config(tmp_path / "custom.py").work_dir != base_work_dir


@pytest.mark.parametrize("warmup", [0, 1])
def test_an_empty_warmup_is_removed_and_a_single_milestone_is_wrapped(warmup):
    options = {"schedule.warmup": warmup, "schedule.drops": 5}
    (scheduler,) = load_resolved_config("tfa/r101_voc_base.py", options).param_scheduler
    assert (scheduler.type, scheduler.milestones) == ("MultiStepLR", [5])


def test_overriding_a_classification_template_is_rejected():
    with pytest.raises(UserError, match=r"arl\.alpha has no effect\. Set model\.arl"):
        load_config("arl/sosn_omniglot_1shot.py", {"arl.alpha": 0.1})
