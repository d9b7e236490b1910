"""Each rule against the reference, with any settings."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.config.table_config import RULES, Rule
from psgpu.table import layout
from psgpu.table.rules import apply_pushes
from psgpu.table.sparse_table import Table
from tests.guard_page import guarded_zeros
from tests.making import table_config
from tests.reference import ReferenceTable, assert_same_lines, lines_of


def fractions(low, high, denominator):
    """Numbers that a float32 holds exactly, so that the reference starts from the same values."""
    return st.integers(low, high).map(lambda numerator: numerator / denominator)


def rules(name):
    return st.builds(
        Rule,
        name=st.just(name),
        learning_rate=fractions(0, 64, 128),
        initial_range=fractions(0, 64, 64),
        bounds=st.tuples(fractions(-64, 0, 32), fractions(1, 64, 32)),
        initial_g2sum=fractions(1, 64, 8),
        beta1_decay_rate=fractions(0, 63, 64),
        beta2_decay_rate=fractions(512, 1023, 1024),
        ada_epsilon=st.sampled_from([2**-27, 2**-10]),
        beta=fractions(1, 64, 16),
        l1=fractions(0, 16, 8),
        l2=fractions(0, 16, 4),
    )


def tables(rule):
    return st.builds(
        replace,
        st.just(table_config(rule)),
        embed=rules(rule),
        embedx=rules(rule),
        embedx_threshold=fractions(0, 8, 4),
        nonclk_coeff=st.sampled_from([0.0, 0.1, 0.25]),
        click_coeff=st.sampled_from([1.0, 0.3]),
        show_scale=st.booleans(),
        zero_init=st.booleans(),
        l2_penalty=st.sampled_from([0.0, 0.0, 0.125, 2.0]),
    )


WIDTH = table_config().width
show_click_slot = st.tuples(st.integers(0, 9), st.integers(0, 2), st.integers(-1, 5))
gradients = st.lists(fractions(-64, 64, 16), min_size=WIDTH, max_size=WIDTH)


def guarded_copy(values, dtype):
    array = guarded_zeros(np.shape(values), dtype)
    array[:] = values
    return array


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=30)
@given(
    data=st.data(),
    key=st.integers(0, 2**64 - 1),
    seed=st.integers(0, 2**63 - 1),
    scale=st.sampled_from([1.0, 0.5, 3.0]),
    pushes=st.lists(st.tuples(show_click_slot, gradients), min_size=3, max_size=6),
)
def test_a_row_follows_the_reference(rule, data, key, seed, scale, pushes):
    config = data.draw(tables(rule))
    table = Table(config, seed)
    reference = ReferenceTable(config, seed)
    keys = guarded_copy(np.uint64([key]), np.uint64)
    rows = guarded_copy(table.read(keys), np.float32)
    for step, (counts, grads) in enumerate(pushes, start=1):
        apply_pushes(table.layout)(
            settings=guarded_copy(layout.settings(config, step), np.float32),
            seed=np.uint64(seed),
            keys=keys,
            rows=rows,
            targets=guarded_copy([0], np.int32),
            counts=guarded_copy([counts], np.float32),
            grads=guarded_copy([grads], np.float32),
            scale=scale,
        )
        show, click, slot = np.float32([counts]).T
        reference.push(keys, scale * np.array([grads]), show, click, slot)
        assert_same_lines(lines_of(table.layout, keys, rows), reference.lines())
