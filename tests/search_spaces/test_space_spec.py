from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from ghostgraft import InputError
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space_spec import SpaceSetting, SpaceSpec, read_space
from ghostgraft.search_spaces.transforms.space_builder import build_space

EXAMPLE = Path(__file__).parents[2] / "examples" / "space.yaml"


@pytest.fixture
def select_choices(tiny, tmp_path):
    """Writes a space file, and returns the text of the choices that it selects in the tiny model."""

    def select_from_file(text, encoding="utf-8"):
        (tmp_path / "space.yaml").write_bytes(text.encode(encoding))
        stored = read_space(tmp_path / "space.yaml").model_dump_json()
        choices = build_space(tiny.model, 64, TypeAdapter(SpaceSetting).validate_json(stored)).choices
        return str(Plan(tuple(choices)))

    return select_from_file


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("options: dcn", "2=dcn,4=dcn,7=dcn"),
        ("sites: [3, 08]", "3=ghost,3=ghostv2,3=w75,3=w50,3=w25,8=ghost,8=w50"),
        ("options: depth", "2=d0,4=d0,7=d0"),
        ("sites: {4: [w50, depth], head: reg_max}", "4=d0,4=w50,4=w50_d0,reg_max=8,reg_max=4,reg_max=1"),
        ("sites: {activation: relu, reg_max: [1, 8]}", "activation=relu,reg_max=8,reg_max=1"),
        ("options: [Ghost]\nsites: 1-3, 8\nexclude: 2", "1=ghost,3=ghost,8=ghost"),
        ("options: [ghost, dcn]\nsites: [3]", "3=ghost"),
        (
            "options: ghost\nsites:\n  1:\n  2, 4: dcn\n  4-7: [ghostv2]",
            "1=ghost,2=dcn,4=ghostv2,4=dcn,7=ghostv2",
        ),
        (EXAMPLE.read_text(), "4=ghost,4=ghostv2,7=ghost,7=dcn,8=ghost"),
    ],
)
def test_space_file_restricts_sites_and_options(select_choices, text, expected):
    assert select_choices(text) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_space_file_in_windows_encoding_is_read(select_choices, encoding):
    assert select_choices("options:\tdcn\r\nsites: [2]\r\n", encoding) == "2=dcn"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should hold"),
        ("- 7\n- 8", "should hold"),
        ("site: [7]", "Did you mean 'sites'"),
        ("sites: []", "sites is empty"),
        ("options:", "options is empty"),
        ("sites: [7]\nsites: [8]", "line 2: the key sites is set twice"),
        ("sites:\n  7: ghost\n  07: dcn", "7 is listed twice"),
        ("sites: [8-2]", "not a layer"),
        ("sites: [-1]", "not a layer"),
        ("sites: [[7]]", "flat list"),
        ("sites: [7", "Cannot read"),
        ("options: [ghostv3]", "unknown option 'ghostv3'"),
        ("sites: [5]", "no site. Its sites are: 1, 2, 3, 4, 7, 8, activation, reg_max"),
        ("exclude: [50]", "no site"),
        ("sites: {3: [ghost, dcn]}", "puts dcn at 3, which takes only: ghost, ghostv2, width"),
        ("options: dcn\nsites: [2, 3]", "puts dcn at 3"),
    ],
)
def test_invalid_space_file_is_rejected(select_choices, text, message):
    with pytest.raises(InputError, match=message):
        select_choices(text)


def test_setting_is_a_name_or_a_spec_and_never_a_path():
    assert [read_space(name) for name in ("ghost", "full")] == ["ghost", "full"]
    with pytest.raises(ValidationError):
        TypeAdapter(SpaceSetting).validate_python(str(EXAMPLE))
    with pytest.raises(InputError, match="no such file"):
        read_space("gost")


@given(st.dictionaries(st.integers(0, 30), st.lists(st.sampled_from(["ghost", "dcn"]), min_size=1), min_size=1))
def test_spec_selects_exactly_the_listed_choices(sites):
    available = [(site, option) for site in range(31) for option in ("ghost", "dcn")]
    spec = SpaceSpec.model_validate_json(SpaceSpec(sites=sites).model_dump_json())
    expected = {(site, option) for site, options in sites.items() for option in options}
    assert set(spec.select_choices(available, ["ghost", "dcn"], {})) == expected


@given(st.text("sitepon:-,[]{}&*!0123 \n", max_size=30))
def test_arbitrary_text_is_read_or_rejected(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "noise.yaml"
    file.write_text(f"sites: {text}")
    try:
        assert read_space(file).sites
    except InputError as error:
        assert str(file) in str(error)
