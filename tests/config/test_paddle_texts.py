"""Fuzzing the readers of Paddle's texts: the fleet descriptor, the feed description and the trainer description."""

import contextlib
import math
import re

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError
from psgpu.config.paddle.data_feed import read_feed
from psgpu.config.paddle.descriptor import parse_descriptor, read_descriptor
from psgpu.config.paddle.trainer_desc import read_trainer_desc
from psgpu.config.slot import Slot
from psgpu.config.table_config import RULES, Rule
from psgpu.protos import feed_pb2, fleet_pb2, trainer_pb2
from tests.dump.strategies import mutated
from tests.making import table_text

pytestmark = pytest.mark.filterwarnings("ignore:.*escape sequence:DeprecationWarning")  # protobuf's, for "\q"

DESCRIPTOR = (
    table_text("adam", embed_rule="adagrad", weight_bounds=[-1, 1], score="delete_threshold: 0.5")
    + 'trainer_param { sparse_table { table_id: 0 slot_key: "a" } }\n'
)
FEED = """name: "MultiSlotDataFeed" batch_size: 2 pipe_command: "gunzip"
multi_slot_desc {
  slots { name: "label" type: "float" is_dense: true is_used: true shape: [-1, 1] }
  slots { name: "city" type: "uint64" is_used: true }
}
"""
TRAINER = """class_name: "PSGPUTrainer" thread_num: 2 debug: true
dump_fields: "label" dump_fields_path: "out" dump_file_num: 4 dump_converter: "gzip"
worker_places: [0, 1]
downpour_param { stat_var_names: "auc" program_config { program_id: "7" } }
"""
INSERTIONS = st.sampled_from(
    ["", *"{}<>[]:;,\"'\\#/-.09e \né", "//", "nan", "-inf", "1e999", "9" * 30, "\\xff", "\\ud800", "[a.b]", "{" * 2000]
)
# What may stand between two tokens.
GAPS = st.sampled_from([" ", "\n", "\t", "\r\n", " # it's a } comment\n", ' // a " comment\n'])
NAMES = st.text("ab1_.é/#{ ", min_size=1, max_size=5) | st.just("hdfs://a")


def damaged(text):
    """The bytes of a file: a mutated text, a soup of its tokens, or arbitrary ones."""
    soups = st.lists(st.sampled_from(text.split()) | INSERTIONS, max_size=12).map(" ".join)
    texts = mutated(st.just(text), INSERTIONS) | mutated(st.just(text), st.sampled_from(["", *"0123456789-. "])) | soups
    return texts.map(str.encode) | st.binary()


@st.composite
def laid_out(draw, fields):
    """Protobuf text of (name, value) pairs, in any of its spellings. A list of pairs is a block."""
    gap = draw(GAPS)
    tokens = []
    for name, value in fields:
        if isinstance(value, list):
            opening, closing = draw(st.sampled_from([("{", "}"), (": {", "}"), ("<", ">")]))
            tokens += [name, opening, draw(laid_out(value)), closing]
        else:
            tokens += [f"{name}:", f'"{value}"' if isinstance(value, str) else str(value)]
    return gap.join(tokens)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("paddle-texts") / "file"


def read_or_refuse(read, file, data, *arguments):
    """What the reader gives for these bytes, or None if it raises an InputError that begins with the place."""
    file.write_bytes(data)
    try:
        return read(str(file), *arguments)
    except InputError as error:
        assert re.match(rf"{re.escape(str(file))}(:\d+){{0,2}}: ", str(error))
        return None


def protobufs_reading(data, message, **options):
    """The message as protobuf alone reads it, or None: it knows neither // comments nor other encodings."""
    with contextlib.suppress(text_format.ParseError, UnicodeDecodeError):
        return text_format.Merge(data.decode().replace("\r", "\n"), message, **options)
    return None


@st.composite
def rules(draw):
    """A Rule, and the fields that describe it."""
    name = draw(st.sampled_from(RULES))
    numbers = {"learning_rate": draw(st.floats(0, 1e30)), "initial_range": draw(st.floats(0, 1))}
    if name in ("adagrad", "std_adagrad"):
        numbers["initial_g2sum"] = draw(st.floats(1e-30, 1e30))
    if name == "torch_adagrad":
        numbers["initial_g2sum"] = draw(st.floats(0, 1e30))
        numbers["ada_epsilon"] = draw(st.floats(1e-30, 1))
    if "adam" in name:
        numbers["beta2_decay_rate"] = draw(st.floats(0, 0.9999))
    if name == "ftrl":
        numbers |= {field: draw(st.floats(1e-6, 1e30)) for field in ("beta", "l1", "l2")}
    lower, upper = sorted(draw(st.lists(st.integers(-100, 100), min_size=2, max_size=2)))
    block = next(block for block in ("naive", "torch_adagrad", "adagrad", "adam", "ftrl") if block in name)
    fields = [("name", name), (block, [*numbers.items(), ("weight_bounds", lower), ("weight_bounds", upper)])]
    return Rule(name, bounds=(lower, upper), **numbers), fields


@settings(max_examples=30)
@given(st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=2, unique=True), st.data())
def test_a_descriptor_gives_the_tables_that_it_was_written_from(table_ids, data):
    expected = {}
    tables = []
    routes = []
    for table_id in table_ids:
        dim = data.draw(st.integers(0, 4096))
        slots = data.draw(st.lists(NAMES, max_size=2, unique=True))
        embed, embed_fields = data.draw(rules())
        embedx, embedx_fields = data.draw(rules())
        expected[table_id] = (table_id, dim, embed, embedx, tuple(slots))
        accessor = [
            ("accessor_class", "CtrCommonAccessor"),
            ("embedx_dim", dim),
            ("embed_sgd_param", embed_fields),
            ("embedx_sgd_param", embedx_fields),
        ]
        tables.append(("downpour_table_param", [("table_id", table_id), ("accessor", accessor)]))
        routes.append(("sparse_table", [("table_id", table_id), *(("slot_key", slot) for slot in slots)]))
    text = data.draw(laid_out([("server_param", [("downpour_server_param", tables)]), ("trainer_param", routes)]))

    descriptor = parse_descriptor(text, "f")
    found = [(table.id, table.embedx_dim, table.embed, table.embedx, table.slots) for table in descriptor.tables]
    assert found == [expected[table_id] for table_id in sorted(table_ids)]
    assert descriptor.warning is None


@settings(max_examples=500)
@given(damaged(DESCRIPTOR))
def test_a_damaged_descriptor_gives_sound_tables_or_is_refused(file, data):
    descriptor = read_or_refuse(read_descriptor, file, data)
    if descriptor is None:
        return
    assert parse_descriptor(descriptor.text, "stored").tables == descriptor.tables
    (table,) = descriptor.tables
    for rule in (table.embed, table.embedx):
        assert 0 <= rule.learning_rate < math.inf and rule.bounds[0] <= rule.bounds[1]
    message = protobufs_reading(data, fleet_pb2.PSParameter())
    if message is not None:
        accessor = message.server_param.downpour_server_param.downpour_table_param[0].accessor
        assert table.embedx_dim == accessor.embedx_dim
        assert table.embedx.learning_rate == accessor.embedx_sgd_param.adam.learning_rate
        assert table.delete_threshold == accessor.ctr_accessor_param.delete_threshold


@given(mutated(st.just('\n  uri: "hdfs://a"\n  user: "me"\n  passwd: "s3cret"\n'), INSERTIONS))
def test_no_damage_in_the_file_systems_block_shows_its_password(block):
    try:
        shown = repr(parse_descriptor(f"{DESCRIPTOR}fs_client_param {{{block}}}\n", "f"))
    except InputError as error:
        shown = str(error)
    assert "s3cret" not in shown


@settings(max_examples=30)
@given(st.lists(NAMES, min_size=1, max_size=4, unique=True), st.integers(1, 2**31 - 1), st.data())
def test_a_feed_gives_the_slots_that_it_was_written_from(file, names, batch_size, data):
    expected = []
    slots = []
    for name in names:
        kind = data.draw(st.sampled_from(["uint64", "float"]))
        used = name == names[0] or data.draw(st.booleans())
        shape = data.draw(st.lists(st.integers(1, 9), max_size=2))
        expected.append(Slot(name, holds_keys=kind == "uint64", used=used, width=math.prod(shape) if shape else None))
        fields = [("name", name), ("type", kind), ("is_used", used), ("is_dense", bool(shape))]
        slots.append(("slots", fields + [("shape", size) for size in (-1, *shape)]))
    file.write_bytes(data.draw(laid_out([("batch_size", batch_size), ("multi_slot_desc", slots)])).encode())
    feed = read_feed(str(file))
    assert (list(feed.slots), feed.batch_size, feed.warning) == (expected, batch_size, None)


@settings(max_examples=150)
@given(damaged(FEED), st.booleans())
def test_a_damaged_feed_gives_sound_slots_or_is_refused(file, data, allow_command):
    feed = read_or_refuse(read_feed, file, data, allow_command)
    if feed is None:
        return
    names = [slot.name for slot in feed.slots]
    assert all(names) and len(set(names)) == len(names)
    assert feed.batch_size >= 1 and any(slot.used for slot in feed.slots)
    assert allow_command or feed.command is None
    message = protobufs_reading(data, feed_pb2.DataFeedDesc())
    if message is not None:
        assert (names, feed.batch_size) == ([slot.name for slot in message.multi_slot_desc.slots], message.batch_size)


@settings(max_examples=30)
@given(st.lists(NAMES, min_size=1, max_size=3), st.integers(1, 999), st.booleans(), st.data())
def test_a_trainer_description_gives_the_options_that_it_was_written_from(file, names, file_count, debug, data):
    fields = [("dump_fields", name) for name in names]
    fields += [("dump_fields_path", "out"), ("dump_file_num", file_count), ("debug", debug)]
    fields += [("thread_num", 2), ("pull_dense_param", [("threshold", 1)])]
    file.write_bytes(data.draw(laid_out(fields)).encode())
    trainer = read_trainer_desc(str(file), False)
    options = trainer.options
    assert (options["dump_fields"], options["dump_file_num"]) == (tuple(names), file_count)
    assert options.get("profile", False) == debug
    assert "thread_num" in trainer.warning


@settings(max_examples=150)
@given(damaged(TRAINER), st.booleans())
def test_a_damaged_trainer_description_gives_its_options_or_is_refused(file, data, allow_command):
    trainer = read_or_refuse(read_trainer_desc, file, data, allow_command)
    if trainer is None:
        return
    assert allow_command or not trainer.options.get("dump_converter")
    message = protobufs_reading(data, trainer_pb2.TrainerDesc(), allow_unknown_field=True)
    if message is not None and message.dump_fields_path:
        assert trainer.options.get("dump_fields", ()) == tuple(message.dump_fields)


@pytest.mark.parametrize("gap", ["", " ", " # a: comment\n", "\n// a comment\n  "])
def test_a_mistyped_name_in_a_trainer_description_is_refused_whatever_follows_it(file, gap):
    file.write_text(f'debug: true # no: name\ndump_feilds{gap}: "a"')
    with pytest.raises(InputError, match=':2: TrainerDesc has no field "dump_feilds"'):
        read_trainer_desc(str(file), False)
