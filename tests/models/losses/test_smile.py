"""SMILe's loss and its set functions."""

import json
import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmsmile.models import SMILeLoss
from mmsmile.models.losses import set_functions
from mmsmile.utils.errors import UserError

SET_FUNCTION_PAIRS = [("fl", "flmi"), ("gc", "gcmi")]
KERNELS = ["cosine", "euclidean", "rbf"]
LOSS_VARIANTS = [
    dict(intra=intra, inter=inter, kernel=kernel, temperature=temperature)
    for (intra, inter), kernel, temperature in product(SET_FUNCTION_PAIRS, KERNELS, (0.0, 0.2))
]
parametrize_variants = pytest.mark.parametrize(
    "variant", LOSS_VARIANTS, ids=lambda variant: "-".join(map(str, variant.values()))
)


def evaluate_set_functions(embeddings, labels, **options):
    """Return the unweighted value of each set function, by name."""
    values = {}
    for intra, inter in SET_FUNCTION_PAIRS:
        for name, eta in ((intra, 0), (inter, 1)):
            criterion = SMILeLoss(intra=intra, inter=inter, eta=eta, **options)
            values[name] = criterion(embeddings, labels).item()
    return values


def make_embeddings(count):
    return torch.randn(count, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_set_functions_match_cases_verified_with_submodlib(real_data):
    cases = json.loads((real_data / "evaluation/smile-loss-cases.json").read_text())
    assert len(cases) == 4
    for case in cases:
        actual = evaluate_set_functions(
            torch.tensor(case["embeddings"]).double(),
            torch.tensor(case["labels"]),
            novel_labels=case["novel_labels"],
            lam=case["lam"],
        )
        assert actual == pytest.approx({name: case[name] for name in actual}, abs=1e-5)


def test_terms_match_worked_example():
    """Base class: (1, 0) and (0, 1). Novel class: (0.6, 0.8). Between them, S is 0.6 and 0.8."""
    embeddings = torch.tensor([[2.0, 0], [0, 1], [3, 4]])
    labels = torch.tensor([0, 0, 1])
    expected = {"fl": 0.8 + 1.4, "flmi": 1.4 + 0.5 * 0.8, "gc": 2.8 - 0.5 * 3, "gcmi": 1.4}
    actual = evaluate_set_functions(embeddings, labels, novel_labels=[1], lam=0.5)
    assert actual == pytest.approx(expected)
    terms = SMILeLoss([1], eta=0.25, lam=0.5, loss_weight=2).terms(embeddings, labels)
    assert [terms["intra"].item(), terms["inter"].item()] == pytest.approx([3.3, 0.9])


def evaluate_equations(points, labels, novel_labels, lam, kernel, temperature, reduction, sigma):
    """Evaluate each set function in pure Python, one summand at a time."""

    def compute_similarity(i, j):
        a, b = points[i], points[j]
        if kernel == "cosine":
            return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)
        distance = math.dist(a, b)
        return -distance if kernel == "euclidean" else math.exp(-(distance**2) / 2 / sigma**2)

    def compute_max_similarity(i, members):
        similarities = [compute_similarity(i, j) for j in members]
        if not temperature:
            return max(similarities)
        mean = sum(math.exp(value / temperature) for value in similarities) / len(members)
        return temperature * math.log(mean)

    def reduce_summands(summands):
        return sum(summands) / (max(len(summands), 1) if reduction == "mean" else 1)

    indices = range(len(labels))
    sets = {label: [i for i in indices if labels[i] == label] for label in labels}
    summands = {name: [] for name in ("fl", "flmi", "cut", "intra", "gcmi")}
    for label, members in sets.items():
        non_members = [i for i in indices if i not in members]
        summands["fl"] += [compute_max_similarity(i, members) for i in non_members]
        summands["cut"] += [compute_similarity(i, j) for i, j in product(members, non_members)]
        summands["intra"] += [compute_similarity(i, j) for i, j in product(members, members)]
        for novel_label, novel_members in sets.items():
            if novel_label == label or novel_label not in novel_labels:
                continue
            summands["flmi"] += [compute_max_similarity(i, novel_members) for i in members]
            summands["flmi"] += [lam * compute_max_similarity(i, members) for i in novel_members]
            summands["gcmi"] += [
                2 * lam * compute_similarity(i, j) for i, j in product(members, novel_members)
            ]
    return {
        "fl": reduce_summands(summands["fl"]),
        "flmi": reduce_summands(summands["flmi"]),
        "gc": reduce_summands(summands["cut"]) - lam * reduce_summands(summands["intra"]),
        "gcmi": reduce_summands(summands["gcmi"]),
    }


@pytest.mark.parametrize("kernel", KERNELS)
@given(
    labels=st.lists(st.sampled_from([0, 3, 4, 9]), max_size=12),
    options=st.fixed_dictionaries(
        {
            "novel_labels": st.lists(st.sampled_from([0, 3, 4, 7]), unique=True),
            "lam": st.floats(0, 2),
            "sigma": st.floats(0.5, 2),
            "temperature": st.sampled_from([0, 0.04, 0.2]),
            "reduction": st.sampled_from(["sum", "mean"]),
        }
    ),
)
def test_set_functions_match_equations(kernel, labels, options):
    embeddings = make_embeddings(len(labels))
    label_tensor = torch.tensor(labels).long()
    actual = evaluate_set_functions(embeddings, label_tensor, kernel=kernel, **options)
    expected = evaluate_equations(embeddings.tolist(), labels, kernel=kernel, **options)
    assert actual == pytest.approx(expected, abs=1e-8)


@parametrize_variants
def test_gradient_matches_finite_differences(variant):
    criterion = SMILeLoss([2, 5], lam=0.7, **variant)
    labels = torch.tensor([0, 2, 2, 5, 0, 1, 5, 0])
    embeddings = make_embeddings(8).requires_grad_()
    assert torch.autograd.gradcheck(lambda inputs: criterion(inputs, labels), embeddings)


EDGE_CASES = {
    "no RoI": (torch.zeros(0, 4), []),
    "one RoI": (make_embeddings(1), [1]),
    "one class": (make_embeddings(5), [1] * 5),
    "duplicates": (make_embeddings(2).repeat(3, 1), [0, 0, 1, 1, 0, 1]),
    "zeros": (torch.zeros(4, 4), [0, 0, 1, 1]),
    "sums overflow float16": (make_embeddings(600) + 5, [0, 1] * 300),
}


@parametrize_variants
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_loss_and_gradient_are_finite_in_edge_cases(variant, dtype, device):
    for reduction, (name, (points, labels)) in product(("sum", "mean"), EDGE_CASES.items()):
        embeddings = points.to(device, dtype, copy=True).requires_grad_()
        criterion = SMILeLoss([1], reduction=reduction, **variant).to(device)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = criterion(embeddings, torch.tensor(labels, device=device).long())
        loss.backward()
        assert loss.dtype == torch.float32
        assert loss.isfinite(), name
        assert embeddings.grad.isfinite().all(), name


@pytest.mark.parametrize("name", ["no RoI", "one RoI", "one class"])
def test_loss_and_gradient_are_zero_without_summands(name):
    points, labels = EDGE_CASES[name]
    embeddings = points.clone().requires_grad_()
    loss = SMILeLoss([1], temperature=0.2)(embeddings, torch.tensor(labels).long())
    loss.backward()
    assert loss == 0
    assert not embeddings.grad.any()


@parametrize_variants
def test_float32_matches_float64_on_each_device(variant, device):
    criterion = SMILeLoss([3], reduction="mean", **variant)
    labels = torch.arange(64) % 5
    float64_embeddings = make_embeddings(64).requires_grad_()
    float32_embeddings = float64_embeddings.detach().to(device, torch.float32).requires_grad_()
    expected = criterion(float64_embeddings, labels)
    actual = criterion(float32_embeddings, labels.to(device))
    expected.backward()
    actual.backward()
    assert actual.item() == pytest.approx(expected.item(), abs=1e-4)
    torch.testing.assert_close(
        float32_embeddings.grad.cpu().double(), float64_embeddings.grad, atol=1e-4, rtol=1e-2
    )


def test_decorator_registers_custom_set_function(monkeypatch):
    # Patched so that the registration is undone after the test.
    monkeypatch.setitem(set_functions.INTRA_FUNCTIONS, "compute_dispersion", None)

    @set_functions.intra
    def compute_dispersion(sets, lam):
        return sets.reduce(-sets.totals.diagonal().sum(), sets.sizes.square().sum())

    criterion = SMILeLoss([], intra="compute_dispersion", eta=0)
    assert criterion(torch.eye(3), torch.tensor([0, 0, 1])) == -3


@pytest.mark.parametrize(
    "option",
    [{"intra": "flmi"}, {"inter": "fl"}, {"kernel": "l2"}, {"reduction": "none"}, {"eta": 2}],
)
def test_invalid_option_raises_error_that_names_it(option):
    with pytest.raises(UserError, match=next(iter(option))):
        SMILeLoss([1], **option)


def test_attraction_matches_worked_example():
    """The intra-class pairs: each point with itself, and (1, 0) with (0.6, 0.8) in both orders."""
    embeddings = torch.tensor([[2.0, 0], [3, 4], [0, 1]])
    labels = torch.tensor([0, 0, 1])
    without_attraction = SMILeLoss([1], loss_weight=2, attraction=0)(embeddings, labels)
    with_attraction = SMILeLoss([1], loss_weight=2, attraction=0.5)(embeddings, labels)
    assert (with_attraction - without_attraction).item() == pytest.approx(-(3 + 2 * 0.6) / 5)
