"""The report's table of one label's permutation importance. Its bars are HTML, so that the browser sets the names."""

from typing import Any

from psgpu.analysis.importance_file import FeatureImportance, LabelImportance
from psgpu.analysis.report.markup import Html, element, join, note, table, text_of, users_text
from psgpu.analysis.report.run_importance import RunImportance
from psgpu.dump.shown_text import visible

_MOST_FEATURES = 40


def importance_table(found: RunImportance, label: LabelImportance) -> Html:
    importance = found.measured
    features = label.features[:_MOST_FEATURES]
    if not features:
        return join([_origin(found), note("No sample has this label, so nothing was measured.")])
    loss = "logloss" if label.loss == "binary" else "mean squared error"
    has_auc = any(feature.auc_fall for feature in features)
    ends = [end for feature in features for end in (feature.loss_rise.value, *(feature.loss_rise.interval or ()))]
    scale = (min(0, *ends), max(0, *ends))
    rows = []
    for feature in features:
        rise = feature.loss_rise
        name = feature.name + (f" (with {', '.join(feature.derived)})" if feature.derived else "")
        interval = " to ".join(map(text_of, rise.interval)) if rise.interval else "undefined"
        row: list[Any] = [users_text(name), _bar(feature, scale), rise.value, interval]
        if has_auc:
            row.append(feature.auc_fall.value if feature.auc_fall else None)
        rows.append(row)
    text = note(
        f"How much the {loss} rises when a feature is shuffled among {label.samples:,} samples, ",
        f"averaged over {importance.repeats:,} shuffles. " if importance.repeats > 1 else "once. ",
        "A bar is grey unless its interval lies above zero: that feature is not shown to help.",
        f" These are the first {len(features)} of {len(label.features):,}." if features != label.features else "",
    )
    header = ["Feature", "", "Rise", "95% interval", *(["Fall of AUC"] if has_auc else [])]
    parts = [_origin(found), text, table(header, rows, kind="named")]
    if advice := importance.advice_on_intervals(label):
        parts.append(note(advice))
    return join(parts)


def _origin(found: RunImportance) -> Html:
    model = found.measured.model
    parts = ["From ", element("bdi", visible(str(found.file)))]
    if model:
        parts += [", measured on ", element("bdi", visible(model.checkpoint))]
    mismatch = element("b", " That is another model than this run's.") if found.is_of_another_model else ""
    return note(*parts, ".", mismatch)


def _bar(feature: FeatureImportance, scale: tuple[float, float]) -> Html:
    """A bar from 0 to the value, and a line over the interval. `scale` has the values at the left and right edges."""
    left_edge, right_edge = scale

    def stretch(one_end: float, other_end: float, kind: str) -> Html:
        length = right_edge - left_edge or 1
        left = (min(one_end, other_end) - left_edge) / length
        return element("i", class_=kind, style=f"left:{left:.1%};width:{abs(other_end - one_end) / length:.1%}")

    estimate = feature.loss_rise
    low, high = estimate.interval or (estimate.value, estimate.value)
    bar = stretch(0, estimate.value, "clear" if feature.helps == "yes" else "unclear")
    return element("div", bar, stretch(low, high, "interval"), class_="bar")
