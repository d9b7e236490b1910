"""One sparse table of a fleet descriptor, Paddle's TableParameter, to a TableConfig."""

import math
from dataclasses import replace
from typing import Any

from psgpu.config.settings_text import other_fields
from psgpu.config.table_config import DEFAULT_BOUNDS, MAX_EMBEDX_DIM, RULES, Rule, TableConfig
from psgpu.errors import InputError, nearest
from psgpu.protos import fleet_pb2

VECTOR_ACCESSOR = "DownpourSparseValueAccessor"  # its row is embedx alone, without embed_w and without a score
# These have AdaGrad for both parts of the row, set in sparse_sgd_param.
_ADAGRAD_ACCESSORS = ("DownpourFeatureValueAccessor", "DownpourCtrAccessor", "DownpourCtrDoubleAccessor")
ACCESSORS = (
    *_ADAGRAD_ACCESSORS,
    VECTOR_ACCESSOR,
    "DownpourUnitAccessor",
    "DownpourDoubleUnitAccessor",
    "DownpourCtrDymfAccessor",
    "DownpourCtrDoubleDymfAccessor",
    "CtrCommonAccessor",
    "CtrDoubleAccessor",
    "CtrDymfAccessor",
    "SparseAccessor",
)

# The pslib dialect names a rule as psgpu does, and the_one_ps by its class.
RULE_CLASSES = {
    "naive": "SparseNaiveSGDRule",
    "adagrad": "SparseAdaGradSGDRule",
    "std_adagrad": "StdAdaGradSGDRule",
    "adagrad_v2": "SparseAdaGradV2SGDRule",
    "adam": "SparseAdamSGDRule",
    "shared_adam": "SparseSharedAdamSGDRule",
}
RULES_NOT_IN_PADDLE = tuple(rule for rule in RULES if rule not in RULE_CLASSES)
_RULES_BY_NAME = {rule: rule for rule in RULES} | {name: rule for rule, name in RULE_CLASSES.items()}

FLOAT32_MAX = 3.4028234e38
_LEAST_DIVISOR = 1e-37  # still a normal float32
_LEAST_FTRL_BETA = 1e-12  # it must outweigh a gradient whose square is 0 as a float32
_LARGEST_BETA = 0.9999999  # still below 1 as a float32

_THRESHOLDS = ("delete_threshold", "delete_after_unseen_days", "base_threshold", "delta_threshold", "delta_keep_days")
_SCORE_FIELDS = ("nonclk_coeff", "click_coeff", "show_scale", "zero_init", "show_click_decay_rate", *_THRESHOLDS)


def settings_block(rule: str) -> str:
    """The name of the block that has a rule's settings."""
    if rule in ("adagrad", "std_adagrad", "adagrad_v2"):
        return "adagrad"
    if rule in ("adam", "shared_adam", "torch_sparse_adam"):
        return "adam"
    return rule


def score_field(accessor_class: str) -> str:
    """The name of the block that has the score's settings and the thresholds."""
    return "downpour_accessor_param" if accessor_class.startswith("Downpour") else "ctr_accessor_param"


def read_table(table: fleet_pb2.TableParameter, place: str) -> tuple[TableConfig, list[str]]:
    """The table's config, and the names of its settings that have no effect. Errors begin with `place`."""
    reader = _TableReader(table, place)
    return reader.read(), reader.unused


class _TableReader:
    """Remembers which of the accessor's fields it has used, so that it can name the others."""

    def __init__(self, table: fleet_pb2.TableParameter, place: str) -> None:
        self._table = table
        self._accessor = table.accessor
        self._place = place
        self._used_fields = ["accessor_class", "fea_dim", "embedx_dim", "table_accessor_save_param", "graph_sgd_param"]
        self.unused = list(other_fields(table, "table_id", "table_class", "type", "accessor", "shard_num"))

    def read(self) -> TableConfig:
        accessor_class = self._accessor.accessor_class
        if accessor_class not in ACCESSORS:
            raise self._error(
                f'accessor_class "{accessor_class}" is not supported for a sparse table. Known: {", ".join(ACCESSORS)}.'
            )
        dim = self._accessor.embedx_dim
        least_dim = 1 if accessor_class == VECTOR_ACCESSOR else 0
        if not least_dim <= dim <= MAX_EMBEDX_DIM:
            raise self._error(f"embedx_dim is {dim}; it must be from {least_dim} to {MAX_EMBEDX_DIM}")
        embed, embedx = self._rules(accessor_class)
        config = TableConfig(
            id=self._table.table_id,
            accessor=accessor_class,
            embedx_dim=dim,
            embed=embed,
            embedx=embedx,
            shard_num=self._table.shard_num,
        )
        if accessor_class != VECTOR_ACCESSOR:
            config = self._with_score(config)
        self._note_unused(config)
        return config

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._place}: {problem}")

    def _use(self, field: str) -> Any:
        """A field of the accessor."""
        self._used_fields.append(field)
        return getattr(self._accessor, field)

    def _note_unused(self, config: TableConfig) -> None:
        table_class = self._table.table_class
        if "Geo" in table_class:
            self.unused.append(f"table_class {table_class} (rows stay in memory)")
        if any(save.converter or save.deconverter for save in self._accessor.table_accessor_save_param):
            self.unused.append("converters (never run)")
        if self._accessor.HasField("graph_sgd_param"):
            graph_rate = self._accessor.graph_sgd_param.feature_learning_rate
            rates = [rule.learning_rate for rule in (config.embed, config.embedx) if rule]
            if not all(math.isclose(rate, graph_rate, rel_tol=1e-6) for rate in rates):
                self.unused.append("feature_learning_rate (each part's learning_rate applies)")
        self.unused += other_fields(self._accessor, *self._used_fields)

    def _with_score(self, config: TableConfig) -> TableConfig:
        """Add the settings of the show-click score, and the thresholds on it."""
        field = score_field(config.accessor)
        block = self._use(field)
        self.unused += other_fields(block, *_SCORE_FIELDS)
        thresholds: dict[str, Any] = {name: self._number(block, field, name) for name in _THRESHOLDS}
        return replace(
            config,
            embedx_threshold=float(self._use("embedx_threshold")),
            nonclk_coeff=self._number(block, field, "nonclk_coeff"),
            click_coeff=self._number(block, field, "click_coeff"),
            # Only ctr_accessor_param has these two.
            show_scale=config.accessor == "SparseAccessor" or getattr(block, "show_scale", True),
            zero_init=getattr(block, "zero_init", True),
            show_click_decay_rate=self._number(block, field, "show_click_decay_rate", low=0, high=1),
            **thresholds,
        )

    def _rules(self, accessor_class: str) -> tuple[Rule | None, Rule]:
        """The rules of embed_w and of embedx."""
        if accessor_class == VECTOR_ACCESSOR:
            if self._accessor.HasField("sparse_commonsgd_param"):
                return None, self._named_rule("sparse_commonsgd_param")
            return None, self._adagrad_rule()
        if accessor_class in _ADAGRAD_ACCESSORS:
            rule = self._adagrad_rule()
            return rule, rule
        return self._named_rule("embed_sgd_param"), self._named_rule("embedx_sgd_param")

    def _adagrad_rule(self) -> Rule:
        return self._rule("adagrad", self._use("sparse_sgd_param"), "sparse_sgd_param")

    def _named_rule(self, field: str) -> Rule:
        """Read a field that has a rule's name, and a block of settings for each family of rules."""
        choice = self._use(field)
        if choice.name not in _RULES_BY_NAME:
            problem = f'"{choice.name}" is not a rule' if choice.name else "is missing"
            suggestion = nearest(choice.name, _RULES_BY_NAME)
            raise self._error(f"{field}.name {problem}.{suggestion} Known: {', '.join(_RULES_BY_NAME)}.")
        rule = _RULES_BY_NAME[choice.name]
        block = settings_block(rule)
        self.unused += [f"{field}.{other}" for other in other_fields(choice, "name", block)]
        return self._rule(rule, getattr(choice, block), f"{field}.{block}")

    def _rule(self, name: str, block: Any, path: str) -> Rule:
        """`path` names the block of settings in messages."""
        bounds = tuple(block.weight_bounds) or DEFAULT_BOUNDS
        if len(bounds) != 2:
            raise self._error(f"{path}.weight_bounds needs two values or none, not {len(bounds)}")
        lower, upper = bounds
        if not lower <= upper:  # NaN fails it too
            raise self._error(f"{path}.weight_bounds is {lower:g}, {upper:g}; the lower bound comes first")
        numbers = {field: self._number(block, path, field, low=0) for field in ("learning_rate", "initial_range")}
        if name in ("adagrad", "std_adagrad"):
            numbers["initial_g2sum"] = self._number(block, path, "initial_g2sum", low=_LEAST_DIVISOR)
        if name == "torch_adagrad":
            numbers["initial_g2sum"] = self._number(block, path, "initial_g2sum", low=0)
            numbers["ada_epsilon"] = self._number(block, path, "ada_epsilon", low=_LEAST_DIVISOR)
        if settings_block(name) == "adam":
            numbers["ada_epsilon"] = self._number(block, path, "ada_epsilon", low=_LEAST_DIVISOR)
            for field in ("beta1_decay_rate", "beta2_decay_rate"):  # Adam divides by 1 - beta ** steps
                numbers[field] = self._number(block, path, field, low=0, high=_LARGEST_BETA)
        if name == "ftrl":
            numbers["beta"] = self._number(block, path, "beta", low=_LEAST_FTRL_BETA)
            for field in ("l1", "l2"):
                numbers[field] = self._number(block, path, field, low=0)
        return Rule(name, bounds=(lower, upper), **numbers)

    def _number(self, block: Any, path: str, field: str, low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX) -> float:
        value = float(getattr(block, field))
        if low <= value <= high:
            return value
        if value < low:
            wanted = f"at least {low:g}"
        elif high < FLOAT32_MAX:
            wanted = f"at most {high}"
        else:
            wanted = "finite"
        raise self._error(f"{path}.{field} is {value:g}; it must be {wanted}")
