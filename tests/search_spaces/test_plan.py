import pytest
from hypothesis import given
from hypothesis import strategies as st

from ghostgraft import InputError
from ghostgraft.search_spaces.plan import Plan


@given(st.dictionaries(st.integers(0, 99), st.sampled_from(["ghost", "dcn"])), st.randoms(use_true_random=False))
def test_plan_text_is_independent_of_order_and_spacing(choices, random):
    parts = [f" {site} = {option} " for site, option in choices.items()] * 2
    random.shuffle(parts)
    assert str(Plan.parse(",".join(parts))) == ",".join(f"{site}={choices[site]}" for site in sorted(choices))


@given(st.text("0179=, ghost-²\np3w_d", max_size=20))
def test_arbitrary_text_is_parsed_or_rejected(text):
    try:
        plan = Plan.parse(text)
    except InputError as error:
        assert "plan" in str(error)
    else:
        assert Plan.parse(str(plan)) == plan


def test_digest_is_stable():
    """Resume finds stored jobs by it."""
    assert Plan.parse("23=ghost,7=ghost").digest == "aa6df7412f"


def test_sites_sort_numerically():
    plan = Plan.parse("23=Ghost,").with_choice(7, "ghost")
    assert (str(plan), plan.format_summary()) == ("7=ghost,23=ghost", "ghost at 7, 23")


@pytest.mark.parametrize(
    "text", ["7", "7=", "-1=ghost", "7=ghost;8=ghost", "7=ghost,7=dcn", "7=8", "imgsz=w50", "neck=w50"]
)
def test_malformed_plan_is_rejected(text):
    with pytest.raises(InputError):
        Plan.parse(text)


def test_named_sites_sort_after_layers():
    plan = Plan.parse("p3=box50, imgsz=96, Levels=p3_p4, 10=w50_d0, 9=ghost")
    assert str(plan) == "9=ghost,10=w50_d0,imgsz=96,levels=p3_p4,p3=box50"
    assert (plan.blocks, list(plan.pruning), plan.get_imgsz(640)) == ({9: "ghost"}, [10, "imgsz", "levels", "p3"], 96)
