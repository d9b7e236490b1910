import pytest

from psgpu import InputError
from psgpu.config.paddle.descriptor import parse_descriptor, read_descriptor
from psgpu.config.paddle.table_parameter import ACCESSORS
from psgpu.config.table_config import Rule
from tests.making import table_text
from tests.running import ROOT


def test_every_published_descriptor_loads_but_two(shared):
    refused = {}
    accessors = set()
    for path in [*shared.glob("descriptors/**/*.prototxt"), *shared.glob("paddle-golden/descriptors/*")]:
        try:
            descriptor = read_descriptor(str(path))
        except InputError as error:
            refused[path.stem] = str(error)
            continue
        accessors |= {table.accessor for table in descriptor.tables}
        assert "PLACEHOLDER" not in repr(descriptor) and "xbox" not in repr(descriptor)
        assert parse_descriptor(descriptor.text, "stored").tables == descriptor.tables
    assert refused.keys() == {"pslib2019_server_test", "oneps_doc_server_log"}
    assert '"DownpourTestAccessor"' in refused["pslib2019_server_test"]
    assert '"CommMergeAccessor"' in refused["oneps_doc_server_log"]
    assert len(accessors) >= len(ACCESSORS) - 1


def test_unused_settings_are_named_in_one_warning(shared):
    descriptor = read_descriptor(str(shared / "descriptors/feed_reqi_ssd.prototxt"))
    warning = f"{descriptor.warning} {descriptor.ssd_warning('--cache-memory')}"
    assert "\n" not in warning
    assert all(words in warning for words in ("dense table 1", "converters", "DownpourSparseSSDTable", "fs_client"))


@pytest.mark.parametrize("name", ["naive", "adagrad", "adam", "ftrl"])
def test_examples_use_only_what_has_an_effect(name):
    descriptor = read_descriptor(str(ROOT / f"examples/{name}.prototxt"))
    assert (descriptor.tables[0].embedx.name, descriptor.warning) == (name, None)


def test_each_part_has_its_own_rule_and_bounds():
    text = table_text("shared_adam", embed_rule="naive")
    text = text.replace("adam { ", "adam { weight_bounds: [-1, 2] beta1_decay_rate: 0.5 ")
    (table,) = parse_descriptor(text, "f").tables
    assert table.embed == Rule("naive", 0.05, 0.01, (-10, 10))
    assert table.embedx == Rule("shared_adam", 0.05, 0.01, (-1, 2), beta1_decay_rate=0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table_text().replace("embedx_dim", "embedx_dims"), r'f:2:37: .* "embedx_dims". Did you mean "embedx_dim"'),
        (table_text()[:-4], r"f:\d+:\d+: Expected"),
        (table_text(accessor="Other"), 'accessor_class "Other"'),
        (table_text("adagradd"), 'embed_sgd_param.name "adagradd" is not a rule'),
        (table_text(weight_bounds=[1, -1]), r"adagrad.weight_bounds is 1, -1"),
        (table_text(weight_bounds=[1]), "two values or none"),
        (table_text(learning_rate=-0.1), r"adagrad.learning_rate is -0.1"),
        (table_text(learning_rate="nan"), "learning_rate is nan"),
        (table_text(initial_g2sum=0), "initial_g2sum is 0"),
        (table_text("adam", beta2_decay_rate=1), "beta2_decay_rate is 1"),
        (table_text("torch_adagrad", ada_epsilon=0), "torch_adagrad.ada_epsilon is 0"),
        (table_text("torch_adagrad", initial_g2sum=-1), "torch_adagrad.initial_g2sum is -1"),
        (table_text("torch_sparse_adam", beta2_decay_rate=1), "adam.beta2_decay_rate is 1"),
        (table_text("ftrl", beta=0), "ftrl.beta is 0"),
        (table_text("ftrl", l1=-1), "ftrl.l1 is -1"),
        (table_text("ftrl", l2="inf"), "ftrl.l2 is inf"),
        (table_text(dim=5000), "embedx_dim is 5000"),
        (table_text() + table_text(dim=4), "two different tables have table_id 0"),
        ("", "no sparse table"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(InputError, match=message):
        parse_descriptor(text, "f")


@pytest.mark.parametrize(
    "block",
    ['passwd: "s3cret" oops: 1', "passwd: s3cret", 'passwd: "s3cret', 'password: "s3cret"', 'pwd: "s3cret"',
     "passwd:\n s3cret", 'passwd: "a"s3cret"', 'uri: "x"\n passwd "a"\n s3cret'],
)  # fmt: skip
def test_no_error_shows_a_password(block):
    with pytest.raises(InputError, match=r"f:\d+:\d+") as caught:
        parse_descriptor(f"{table_text()}fs_client_param {{\n{block}\n}}", "f")
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "f").write_text("# café\n// it's a comment\n" + table_text() * 2, encoding, newline=newline)
    assert read_descriptor(str(tmp_path / "f")).tables == parse_descriptor(table_text(), "f").tables
