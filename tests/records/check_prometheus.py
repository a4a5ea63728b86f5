"""Prometheus's own client library must read from the text what the C ABI gave as values."""

import sys
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

Series = tuple[str, frozenset[tuple[str, str]]]


def from_values(text: str) -> dict[Series, float]:
    rows = (row.split("\0") for row in text.split("\1")[:-1])
    return {
        (name, frozenset(zip(rest[::2], rest[1::2], strict=True))): float(value)
        for name, value, *rest in rows
    }


def from_text(text: str) -> dict[Series, float]:
    values: dict[Series, float] = {}
    families = list(text_string_to_metric_families(text))
    assert len({family.name for family in families}) == len(families), "a family comes twice"
    for family in families:
        assert family.type in ("counter", "gauge", "histogram") and family.documentation, family
        buckets: list[tuple[float, float]] = []
        for sample in family.samples:
            labels = frozenset(sample.labels.items())
            if family.type != "histogram":
                values[sample.name, labels] = sample.value
            elif sample.name.endswith("_bucket"):
                buckets.append((float(sample.labels["le"]), sample.value))
            elif sample.name.endswith("_count"):
                assert all(list(column) == sorted(column) for column in zip(*buckets, strict=True)), family
                assert buckets[-1] == (float("inf"), sample.value), family
                values[family.name, labels], buckets = sample.value, []
    return values


stem, manual = sys.argv[1], Path(sys.argv[2]).read_text(encoding="utf-8")
values = from_values(Path(f"{stem}.values").read_text(encoding="utf-8"))
assert from_text(Path(f"{stem}.prom").read_text(encoding="utf-8")) == values
assert any(text.endswith('/a "b"\\\n} 1\né') for _, labels in values for _, text in labels)
unlisted = {name for name, _ in values if f"`{name.removeprefix('kvloft_')}`" not in manual}
assert not unlisted, f"the manual lacks {unlisted}"
