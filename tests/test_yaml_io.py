import pickle

import pytest

from ghostgraft.yaml_io import YamlDocument, YamlError, read_yaml


def test_scalars_are_text_unless_typed():
    content = b"names: [no, 010, null]"
    assert read_yaml(content).value == {"names": ["no", "010", "null"]}
    assert read_yaml(content, typed=True).value == {"names": [False, 8, None]}


def test_empty_file_has_no_value():
    assert read_yaml(b"# comment\n") == YamlDocument(None, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tabs_and_no_break_spaces_are_accepted_next_to_syntax(tmp_path, encoding):
    path = tmp_path / "file.yaml"
    path.write_bytes("names:\r\n\t-\u00a0a\u00a0b\r\nnc:\t1\u00a0\r\n".encode(encoding))
    assert read_yaml(path).value == {"names": ["a\u00a0b"], "nc": "1"}


def test_space_normalization_can_be_disabled():
    assert read_yaml("name: a\u00a0".encode(), normalize_spaces=False).value == {"name": "a\u00a0"}


def test_backslashes_become_slashes_only_under_path_keys():
    content = b'Train:\n  - "images\\train"\nname: "a\\tb"'
    assert read_yaml(content, path_keys=["train"]).value == {"Train": ["images/train"], "name": "a\tb"}


def test_duplicate_keys_are_detected_after_normalization():
    content = b"a: 1\nb: 2\nA: 3"
    assert read_yaml(content).value == {"a": "1", "b": "2", "A": "3"}
    assert read_yaml(content, normalize_key=str.lower, can_repeat="a".__eq__).value == {"a": "3", "b": "2"}
    with pytest.raises(YamlError, match="line 3: the key a is set twice"):
        read_yaml(content, normalize_key=str.lower, can_repeat="b".__eq__)


def test_get_line_finds_top_level_keys():
    document = read_yaml(b"# comment\nother:\n  nc: 1\n'Names': [a]")
    assert [document.get_line(key) for key in ("names", "nc")] == [4, None]


@pytest.mark.parametrize(
    ("content", "options", "reason", "line"),
    [
        (b"a: 1\nb: c: d", {}, "not valid YAML: mapping values", 2),
        (b"a: \x00", {}, "not valid YAML: unacceptable character", None),
        (b"a: \xe9", {}, "can't decode", None),
        (b"a: 2024-13-45", {"typed": True}, "month", None),
        (b"a: 12", {"max_bytes": 4}, "larger than 4 bytes", None),
        (b"a: &a [1, 2]\nb: [*a, *a]", {"max_values": 12}, "more than 12 values", None),
        (b"a: &a [*a]", {}, "nested more than 12 deep", None),
        (b"a: [[1]]", {"max_depth": 3}, "nested more than 3 deep", None),
    ],
)
def test_error_has_the_file_the_reason_and_the_line(tmp_path, content, options, reason, line):
    path = tmp_path / "file.yaml"
    path.write_bytes(content)
    with pytest.raises(YamlError) as caught:
        read_yaml(path, **options)
    error = pickle.loads(pickle.dumps(caught.value))  # as between processes
    assert reason in error.reason
    assert error.line == line
    assert str(error).startswith(f"Cannot read {path}, line {line}: " if line else f"Cannot read {path}: ")


def test_missing_file_is_reported_by_name(tmp_path):
    with pytest.raises(YamlError, match=r"Cannot read the config file: .*No such file"):
        read_yaml(tmp_path / "missing.yaml", name="the config file")
