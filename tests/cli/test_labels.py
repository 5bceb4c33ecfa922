import pytest

from armlite import ArmliteError
from armlite.tools.labels import read_labels

NAMES = ["tench", "tabby, tabby cat", "café"]
PLAIN = "\n".join(NAMES)


@pytest.fixture
def read(tmp_path):
    def read(content, classes=3):
        (tmp_path / "labels").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_labels(tmp_path / "labels", classes)

    return read


def numbered(pattern, start=0):
    return "".join(pattern.format(number, name) + "\n" for number, name in enumerate(NAMES, start))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        f"\n{PLAIN}\n\n\n",
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", " \t\n\n"),
        PLAIN.encode("utf-8-sig"),
        f"# my classes\n{PLAIN}",
        f"background\n{PLAIN}",
        'tench\n"tabby, tabby cat"\ncafé\n',
        numbered("{} {}"),
        numbered("{:3}  {}").encode("utf-8-sig"),
        numbered("{}:{}"),
        numbered("{}\t{}"),
        numbered("{}. {}", start=1),
        numbered("{}) {}", start=1),
        "id;name\n" + numbered("{};{}"),
        "Classes\n\nid,name\n" + numbered('"{}","{}"'),
        "index,mid,display_name\n" + numbered('{},/m/09x0r,"{}"'),
        "Label,ID,checked\n" + numbered('"{1}",{0},yes'),
        "id,name\n" + numbered("{},{}"),
        "id,name\n" + numbered("{}.0,{}"),
        PLAIN.replace(" ", "\xa0"),
        "2 café\n0 tench\n1 tabby, tabby cat",
        "{" + numbered(" {}: '{}',").strip(" ,\n") + "}",
        '["tench", "tabby, tabby cat", "caf\\u00e9"]',
        '{"0": ["n01", "tench"], "1": ["n02", "tabby, tabby cat"], "2": ["n03", "café"]}',
        '{"id2label": {"0": "tench", "1": "tabby, tabby cat", "2": "café"}}',
        '{"café": 2, "tench": 0, "tabby, tabby cat": 1}',
        '{"café": 2.0, "tench": 0.0, "tabby, tabby cat": 1.0}',
        '{"0.0": "tench", "1.0": "tabby, tabby cat", "2.00": "café"}',
        '[{"id": 3, "name": "café"}, {"id": 1, "name": "tench"}, {"id": 2.0, "name": "tabby, tabby cat"}]',
        str(NAMES),
        str(dict(enumerate(NAMES))),
        'tench, "tabby, tabby cat", café',
        "path: ../data\ntrain: images/train\nnames:\n" + numbered("  {}: {}"),
        f"train: a\nval: b\nnc: 3\nnames: {NAMES}  # in order",
        "names:\r\n" + numbered("- {1}\r"),
        numbered('item {{\n  name: "/m/01"\n  id: {}\n  display_name: "{}"\n}}', start=1),
    ],
)
def test_the_same_labels_however_they_are_saved(read, content):
    assert read(content) == NAMES


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("0\n1\n2", ["0", "1", "2"]),
        ("5 euros\n10 euros\n20 euros", ["5 euros", "10 euros", "20 euros"]),
        ("1 euro\n2 euros\n5 euros", ["1 euro", "2 euros", "5 euros"]),
        ("0 person\n2 car", ["person", "", "car"]),
        ("1 person\n2 car", ["", "person", "car"]),
        ('{"0": "person", "1": null, "2": "car"}', ["person", "", "car"]),
        ('["person", null, "car"]', ["person", "", "car"]),
        ("names: [no, ~, 007]", ["no", "", "007"]),
        ("[PAD]\n[UNK]\n[MASK]", ["[PAD]", "[UNK]", "[MASK]"]),
        ("person\n\ncar", ["person", "", "car"]),
    ],
)
def test_numbers_that_are_names_and_classes_without_one(read, content, expected):
    assert read(content) == expected


def test_imagenet_names_suit_a_model_with_a_background_class(read):
    assert read("\n".join(f"n{index}" for index in range(1000)), 1001)[:2] == ["background", "n0"]


def test_the_80_names_of_coco_suit_a_model_that_numbers_90(read):
    names = read("\n".join(["person", *(f"n{index}" for index in range(1, 79)), "toothbrush"]), 90)
    assert (names[10:13], names[16], names[89]) == (["n10", "", "n11"], "n15", "toothbrush")


def test_without_a_count_the_names_keep_their_numbers(read):
    assert read("1 person\n3 car", None) == ["", "person", "", "car"]
    assert read(PLAIN, None) == NAMES
    with pytest.raises(ArmliteError, match="number the names"):
        read("person\n\ncar", None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "0 names"),
        ("a\nb", "2 names, but the model has 3 classes"),
        (f"name\n{PLAIN}", "4 names"),
        ("0 a\n7 b", "from 0 to 7"),
        ("0 a\n1 b\n1 c\n2 d", "'1 c' lacks a number of its own"),
        (b"\x89PNG\0\0", "save it as UTF-8"),
        *((PLAIN.encode(encoding), "save it as UTF-8") for encoding in ("utf-16", "utf-32", "cp1252", "mac-roman")),
        ("a\nb\nc".encode("utf-16-le"), "save it as UTF-8"),
        ("кот\nпёс\nёж".encode("cp1251"), "save it as UTF-8"),
        ("猫\n犬\n鳥".encode("shift-jis"), "save it as UTF-8"),
        ('["a",\n"b",\n"c', "JSON is malformed.*line 3"),
        *((text, "JSON is malformed") for text in ('{"0', "[a, b, c]", "{0: a, 1: b, 2: c}", '[["a"], ["b"', "[")),
        ('{"a": "b"}', "must be a list of names"),
        ('{"0": "a", "1": "b", "1.0": "c", "2": "d"}', "has 1 twice"),
        ('{"0": "a", "1.5": "b", "2": "c"}', "must be a list of names"),
        ('[{"id": 0}, {"id": 1}, {"id": 2}]', "lacks a name"),
        ("nc: 3\nnames: [a, b", "YAML is malformed"),
        ("nc: 3\nval: x\nnames: coco.names", "must be a list of names"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(read, content, message):
    with pytest.raises(ArmliteError, match=message):
        read(content)
