"""The report's table of one label's permutation importance. Its bars are HTML, so that the browser sets the names."""

from typing import Any

from psgpu.analysis.importance_file import Estimate, Importance, LabelImportance
from psgpu.analysis.report.markup import Html, element, join, note, table, text_of, users_text

_MOST_FEATURES = 40


def importance_table(importance: Importance, label: LabelImportance) -> Html:
    features = label.features[:_MOST_FEATURES]
    if not features:
        return note("No sample has this label, so nothing was measured.")
    loss = "logloss" if label.loss == "binary" else "mean squared error"
    has_auc = any(feature.auc_fall for feature in features)
    ends = [end for feature in features for end in (feature.loss_rise.value, *(feature.loss_rise.interval or ()))]
    scale = (min(0, *ends), max(0, *ends))
    rows = []
    for feature in features:
        rise = feature.loss_rise
        name = feature.name + (f" (with {', '.join(feature.derived)})" if feature.derived else "")
        interval = " to ".join(map(text_of, rise.interval)) if rise.interval else "undefined"
        row: list[Any] = [users_text(name), _bar(rise, scale), rise.value, interval]
        if has_auc:
            row.append(feature.auc_fall.value if feature.auc_fall else None)
        rows.append(row)
    text = note(
        f"How much the {loss} rises when a feature is shuffled among {label.samples:,} samples, ",
        f"averaged over {importance.repeats:,} shuffles. " if importance.repeats > 1 else "once. ",
        "A grey bar's interval holds zero: the model is not shown to use that feature.",
        f" These are the first {len(features)} of {len(label.features):,}." if features != label.features else "",
    )
    header = ["Feature", "", "Rise", "95% interval", *(["Fall of AUC"] if has_auc else [])]
    return join([text, table(header, rows, kind="named")])


def _bar(estimate: Estimate, scale: tuple[float, float]) -> Html:
    """A bar from 0 to the value, and a line over the interval. `scale` has the values at the left and right edges."""
    left_edge, right_edge = scale

    def stretch(one_end: float, other_end: float, kind: str) -> Html:
        length = right_edge - left_edge or 1
        left = (min(one_end, other_end) - left_edge) / length
        return element("i", class_=kind, style=f"left:{left:.1%};width:{abs(other_end - one_end) / length:.1%}")

    low, high = estimate.interval or (estimate.value, estimate.value)
    bar = stretch(0, estimate.value, "unclear" if low <= 0 <= high else "clear")
    return element("div", bar, stretch(low, high, "interval"), class_="bar")
