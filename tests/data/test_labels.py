"""Several labels, missing ones, amounts and counts."""

import numpy as np
import pytest

from psgpu import InputError
from psgpu.data.columns import LABEL, WEIGHT, label_columns
from psgpu.schema import Target
from tests.data.reading import data_source, read

NAN = np.nan


def labels_of(result):
    return result.samples.values[:, label_columns(result.schema)]


@pytest.mark.parametrize(
    "content",
    [
        "click,bought,price,item\n1,,-2.5,7\n,1,3,8\n-1,0,NA,9\n",
        "click:1 price:-2.5 item:7\nbought:1 price:3 item:8\nclick:-1 bought:0 item:9\n",
    ],
)
def test_one_of_several_labels_may_be_missing(tmp_path, content):
    result = read(tmp_path, content, label=["click", "Bought", "price"], loss="price=squared", loss_weight="bought=2")
    assert result.schema.targets == (
        Target(name="click"),
        Target(name="bought", weight=2),
        Target(name="price", loss="squared"),
    )
    assert (result.schema.sparse, result.schema.dense) == (("item",), ())
    np.testing.assert_array_equal(labels_of(result), [[1, NAN, -2.5], [NAN, 1, 3], [0, 0, NAN]])
    assert result.samples.values[:, LABEL].tolist() == [1, 0, 0]


def test_an_amount_is_no_click_and_the_only_label_must_be_there(tmp_path):
    result = read(tmp_path, "price,item\n-1,a\n,b\n7,c\n", label="price", loss="price=squared", max_bad_lines=1)
    assert labels_of(result).tolist() == [[-1], [7]]
    assert result.samples.values[:, LABEL].tolist() == [0, 0]
    assert list(map(str, result.bad)) == ['slot "price" is the label and is missing; it must be a number']


def test_a_column_whose_name_has_a_comma_is_one_label(tmp_path):
    assert read(tmp_path, '"a,b",a,b\n1,x,y\n', label="a,b").schema.targets == (Target(name="a,b"),)


def test_counts_are_recognised_and_weigh_as_much_as_their_shows(tmp_path):
    result = read(tmp_path, "click,show,w,item\n3,10,2,a\n2,4,1,b\n5,4,1,c\n", weight="w", max_bad_lines=1)
    assert result.schema.click_counts
    assert result.samples.values[:, [LABEL, WEIGHT]].tolist() == [[3, 20], [2, 4]]
    assert 'holds 5; it must be from 0 to the sample\'s "show"' in str(result.bad[0])


def test_a_stray_count_that_may_be_skipped_is_a_bad_line(tmp_path):
    result = read(tmp_path, "click,show,item\n1,3,a\n2,3,b\n0,3,c\n", max_bad_lines=1)
    assert result.samples.values[:, [LABEL, WEIGHT]].tolist() == [[1, 1], [0, 1]]
    assert len(result.bad) == 1


def test_a_label_that_no_row_has_gets_a_warning(tmp_path, caplog):
    data_source(tmp_path, "click,bought,item\n1,,a\n0,,b\n", label="click,bought")
    assert 'the label "bought" is missing in all of the first 2 rows' in caplog.text


def test_esmm_needs_its_second_label_in_rows_without_a_click(tmp_path):
    with pytest.raises(InputError, match='esmm needs "bought" to be 0 where "click" is 0'):
        data_source(tmp_path, "click,bought,item\n1,1,a\n0,,b\n", label="click,bought", model="esmm")


@pytest.mark.parametrize(("label", "warns"), [("click,bought", False), ("bought,click", True)])
def test_esmm_warns_of_labels_in_the_wrong_order(tmp_path, caplog, label, warns):
    data_source(tmp_path, "click,bought,item\n1,1,a\n1,0,b\n0,0,c\n", label=label, model="esmm")
    assert ("Does --label name the click first?" in caplog.text) == warns


def test_shows_beside_labels_up_to_1_weigh_nothing_unless_they_are_declared_counts(tmp_path):
    content = "click,show,item\n1,10,a\n0,4,b\n"
    assert read(tmp_path, content).samples.values[:, WEIGHT].tolist() == [1, 1]
    assert read(tmp_path, content, click_counts=True).samples.values[:, WEIGHT].tolist() == [10, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "click,bougt"}, '--label: no slot for "bougt". Did you mean "bought"?'),
        ({"label": "click,Click"}, '--label names "click" twice'),
        ({"label": "click,stars"}, 'f0:2: slot "stars" is the label and holds 4; .* --loss stars=squared'),
        ({"loss": "bought=squared"}, '--loss: "bought" is not a label'),
        ({"loss": "click=hinge"}, "it must be one of binary, squared"),
        ({"loss_weight": "click=0"}, "--loss-weight is 0 for every label"),
        ({"label": "click,bought", "dense": "bought"}, '--dense: slot "bought" is the label'),
        ({"click_counts": True}, "--click-counts needs --show"),
        ({"label": "rate", "negative_rate": 0.5}, '--negative-rate needs a first label that is 0 or 1, which "rate"'),
    ],
)
def test_a_wrong_option_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        data_source(tmp_path, "click,bought,stars,rate,item\n1,0,4,0.5,a\n", **options)
