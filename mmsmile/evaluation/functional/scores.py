"""AP, AP50 and AP75 per class and per group of classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from mmsmile.datasets.tasks.detection import METRIC_NAMES
from mmsmile.evaluation.functional.coco import compute_coco_ap, get_detection_limit
from mmsmile.evaluation.functional.precision_recall import Metrics
from mmsmile.evaluation.functional.voc import compute_voc_ap
from mmsmile.structures.annotations import Annotations
from mmsmile.structures.detections import Detections
from mmsmile.utils.errors import UserError, require_known_names

AP_KEYS = ("AP", "AP50", "AP75")
SIZE_KEYS = ("APs", "APm", "APl", "AR")
THRESHOLD_KEYS = ("precision", "recall", "F1")
GROUP_PREFIXES = {"all": "", "base": "b", "novel": "n"}
COLUMN_WIDTH = 8


@dataclass(frozen=True)
class Scores:
    """The result of a detection test, in percent.

    Attributes:
        metric: "voc07", "voc12" or "coco".
        per_class: The `AP_KEYS` of each class. A class without ground truth has None values, and
            is excluded from the means.
        novel_classes: The classes of the "novel" group. The others are the "base" group.
        max_detections: The limit of detections per image and class, if one was applied.
        on_training_set: Whether the model was trained on the scored images.
        threshold: The score threshold of the `THRESHOLD_KEYS`, if they were computed.
        per_class_details: The metrics of each class that `add_size_metrics` and
            `add_details` computed.
        per_group_details: The same metrics of each group.
    """

    metric: str
    per_class: dict[str, Metrics]
    novel_classes: tuple[str, ...]
    max_detections: int | None = None
    on_training_set: bool = False
    threshold: float | None = None
    per_class_details: dict[str, Metrics] = field(default_factory=dict)
    per_group_details: dict[str, Metrics] = field(default_factory=dict)

    @property
    def groups(self) -> dict[str, list[str]]:
        """The class names of "all" and, if there are novel classes, of "base" and "novel"."""
        groups = {"all": list(self.per_class)}
        if self.novel_classes:
            groups["base"] = [name for name in self.per_class if name not in self.novel_classes]
            groups["novel"] = list(self.novel_classes)
        return groups

    @property
    def has_size_metrics(self) -> bool:
        """Whether the details include the `SIZE_KEYS`."""
        return SIZE_KEYS[0] in self.per_group_details.get("all", ())

    def compute_group_means(self) -> dict[str, Metrics]:
        """Average the per-class metrics.

        Returns:
            The `AP_KEYS` of each of `groups`.
        """
        return {
            group: average_metrics(self.per_class, names, AP_KEYS)
            for group, names in self.groups.items()
        }

    def compute_summary(self) -> Metrics:
        """Flatten the group means.

        Returns:
            The means under their conventional names: AP, AP50, AP75, bAP, ..., nAP75.
        """
        return {
            GROUP_PREFIXES[group] + key: metrics[key]
            for group, metrics in self.compute_group_means().items()
            for key in AP_KEYS
        }

    def to_dict(self) -> dict[str, Any]:
        """Convert to the keys of `results.json`.

        Returns:
            The summary, the attributes and any details, as JSON-serializable values.
        """
        content = {
            **self.compute_summary(),
            "metric": self.metric,
            "max_detections": self.max_detections,
            "on_training_set": self.on_training_set,
            "novel_classes": list(self.novel_classes),
            "per_class": self.per_class,
        }
        if self.per_group_details:
            content |= {
                GROUP_PREFIXES[group] + key: value
                for group, metrics in self.per_group_details.items()
                for key, value in metrics.items()
                if group == "all" or key in SIZE_KEYS
            }
            content["threshold"] = self.threshold
            content["per_group_details"] = self.per_group_details
            content["per_class_details"] = self.per_class_details
        return content

    def list_rows(self) -> tuple[list[tuple[str, Metrics]], list[tuple[str, Metrics]]]:
        """List all metrics for a table.

        Returns:
            The title and the metrics of each class, and those of each group.
        """
        class_rows = [
            (
                f"{name} (novel)" if name in self.novel_classes else name,
                metrics | self.per_class_details.get(name, {}),
            )
            for name, metrics in self.per_class.items()
        ]
        group_rows = [
            (group, metrics | self.per_group_details.get(group, {}))
            for group, metrics in self.compute_group_means().items()
        ]
        return class_rows, group_rows

    def format_table(self) -> str:
        """Format the metrics for a terminal.

        Returns:
            A table with one row per class, followed by one per group. With `threshold`, a last
            line names it and the threshold of the best F1.
        """
        class_rows, group_rows = self.list_rows()
        overall = group_rows[0][1]
        keys = [key for key in (*AP_KEYS, *SIZE_KEYS, *THRESHOLD_KEYS) if key in overall]
        title = f"{self.metric} metric" + (", training set" if self.on_training_set else "")
        name_width = max(len(title), *(len(name) for name, _ in class_rows))
        widths = {key: max(COLUMN_WIDTH, len(key) + 2) for key in keys}

        def format_row(name: str, metrics: Metrics) -> str:
            cells = (format_percentage(metrics[key]).rjust(widths[key]) for key in keys)
            return name.ljust(name_width) + "".join(cells)

        header = title.ljust(name_width) + "".join(key.rjust(widths[key]) for key in keys)
        separator = "-" * len(header)
        class_lines = [format_row(*row) for row in class_rows]
        group_lines = [format_row(*row) for row in group_rows]
        lines = [header, separator, *class_lines, separator, *group_lines]
        if self.threshold is not None:
            note = f"Precision, recall and F1 are at threshold {self.threshold} and IoU 0.5."
            best_threshold = overall["best_threshold"]
            if best_threshold is not None:
                best_f1 = format_percentage(overall["best_F1"])
                note += f" The best F1 is {best_f1}, at threshold {best_threshold}."
            lines.append(note)
        return "\n".join(lines)


def evaluate_detections(
    annotations: Annotations,
    detections: Detections,
    metric: str | None = None,
    novel_classes: Sequence[str] = (),
    classes: Sequence[str] | None = None,
) -> Scores:
    """Compute the average precision of detections.

    Args:
        annotations: The ground truth.
        detections: The detections on its images.
        metric: "voc07", "voc12" or "coco". By default, `annotations.metric`.
        novel_classes: The classes to average as the "novel" group.
        classes: The classes to report. By default, `annotations.classes`.

    Returns:
        The metrics of each class in `classes`.

    Raises:
        UserError: If `metric` is unknown, or `annotations` has no box or lacks a requested class.
    """
    require_ground_truth(annotations)
    classes = annotations.classes if classes is None else classes
    annotations.require_classes([*classes, *novel_classes])
    metric = metric or annotations.metric
    require_known_names("metric", [metric], METRIC_NAMES)
    if metric == "coco":
        max_detections = get_detection_limit(annotations)
        ap = compute_coco_ap(annotations, detections, max_detections)
    else:
        max_detections = None
        ap = compute_voc_ap(annotations, detections, use_11_points=metric == "voc07")
    # The columns of `ap` are the IoU thresholds 0.5, 0.55, ..., 0.95.
    values = np.column_stack([ap.mean(axis=1), ap[:, 0], ap[:, 5]])
    metrics_by_class = convert_to_percentages(values, annotations.classes, AP_KEYS)
    per_class = {name: metrics_by_class[name] for name in classes}
    return Scores(metric, per_class, tuple(dict.fromkeys(novel_classes)), max_detections)


def require_ground_truth(annotations: Annotations) -> None:
    """Check that a dataset can be evaluated.

    Args:
        annotations: The test set.

    Raises:
        UserError: If it has no box.
    """
    if not any(record.names for record in annotations.records):
        raise UserError(f"{annotations.source} has no box to score against.")


def convert_to_percentages(
    values: np.ndarray, classes: Sequence[str], keys: Sequence[str]
) -> dict[str, Metrics]:
    """Name the entries of an array of metrics.

    Args:
        values: (C, K) fractions, with NaN for an undefined metric.
        classes: The C class names.
        keys: The K metric names.

    Returns:
        The percentages by class and key, with None for NaN.
    """
    return {
        name: {
            key: None if np.isnan(value) else value for key, value in zip(keys, row, strict=True)
        }
        for name, row in zip(classes, (100 * values).tolist(), strict=True)
    }


def average_metrics(
    per_class: Mapping[str, Metrics], names: Sequence[str], keys: Sequence[str]
) -> Metrics:
    """Average metrics over the classes for which they are defined.

    Args:
        per_class: The metrics by class name.
        names: The classes to average.
        keys: The metrics to average.

    Returns:
        The mean of each key, or None if no class defines it.
    """
    return {key: _compute_mean([per_class[name][key] for name in names]) for key in keys}


def format_percentage(value: float | None) -> str:
    """Format a metric for a table.

    Args:
        value: A percentage, or None if it is undefined.

    Returns:
        The value with two decimals, or "-".
    """
    return "-" if value is None else f"{value:.2f}"


def _compute_mean(values: Sequence[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    # `fmean` rounds once, so the result does not depend on the order of the classes.
    return fmean(defined_values) if defined_values else None
