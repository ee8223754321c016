"""Rungs, the score and a plan's codes are explained in visible text, in the cards that show them."""

import pandas
import pytest
from browsing import find_card, open_view, simulate_run
from playwright.sync_api import expect

from ghostgraft import show

pytestmark = pytest.mark.xdist_group("pages")

TIMES = "\N{MULTIPLICATION SIGN}"
MINUS = "\N{MINUS SIGN}"


def find_definition(container, term):
    """Locate the visible glossary definition of `term` in a page or a card."""
    return container.locator(f".glossary dt:text-is('{term}') + dd, .glossary dt:has(:text-is('{term}')) + dd").filter(
        visible=True
    )


@pytest.mark.parametrize("name", ["greedy", "ladder"])
def test_rung_is_explained_with_the_steps_of_this_run(page, runs, name):
    trials = pandas.read_parquet(runs / name / "trials")
    finalist_id = trials.trial_id[trials.rung.idxmax()]
    rung_1_steps = trials.query("rung == 1").steps.max()
    for tab in ("", "/curves", "/trials", f"/trials/{finalist_id}"):
        open_view(page, f"runs/{name}{tab}")
        definition = find_definition(page, "Rung")
        expect(definition).to_contain_text("One stage of successive halving")
        expect(definition).to_contain_text(f"rung 0, no distillation; rung 1, {rung_1_steps} distillation steps;")


def test_rungs_from_scratch_are_explained_in_epochs(page):
    open_view(page, "runs/scratch")
    definition = find_definition(page, "Rung")
    expect(definition).to_contain_text("rung 0, 10 epochs; rung 1, 20 epochs; rung 2, 40 epochs.")
    expect(definition).not_to_contain_text("distillation")


def test_score_formula_has_the_weights_and_objective_of_this_run(page, run_directory):
    simulate_run(run_directory, accuracy_weight=0.8, size_weight=0.3, objective="flops", rounds=1)
    formula = f"0.8 {TIMES} mean(mAP50, mAP50-95) {MINUS} 0.3 {TIMES} FLOPs / baseline FLOPs"
    trial = pandas.read_parquet(run_directory / "trials").iloc[-1]
    cost_ratio = trial.gflops / show(run_directory).baseline.gflops
    assert trial.score == pytest.approx(0.8 * (trial.map50 + trial.map50_95) / 2 - 0.3 * cost_ratio)
    for tab in ("", "/curves", "/trials", f"/trials/{trial.trial_id}"):
        open_view(page, f"runs/{run_directory.name}{tab}")
        expect(find_definition(page, "Score")).to_contain_text(formula)

    open_view(page, f"overlay?run={run_directory.name}&run=greedy")
    default_formula = f"0.94 {TIMES} mean(mAP50, mAP50-95) {MINUS} 0.06 {TIMES} parameters / baseline parameters"
    expect(find_definition(page, "Score")).to_contain_text(
        [f"In {run_directory.name}: {formula}", f"In greedy: {default_formula}"]
    )


def test_cards_explain_only_the_codes_that_they_show(page):
    open_view(page, "runs/ladder/network")
    sensitivity_card = find_card(page, "Sensitivity of each option")
    expect(sensitivity_card.locator(".glossary code")).to_have_text(["w75", "d0", "box50", "cls50", "levels=p3"])
    for view in ("ladder", "ladder/curves", "ladder/trials"):
        open_view(page, f"runs/{view}")
        expect(find_definition(page, "levels=p3")).to_contain_text("Detects only at P3")
    open_view(page, "runs/greedy/trials")
    expect(page.locator(".glossary code")).to_have_text(["ghost"])


def test_every_built_in_code_is_explained(page):
    expected_by_code = {
        "w50": "50% of the layer's channels",
        "d1": "keeps 1 of the layer's bottlenecks",
        "box25": "25% of the channels in that level's box branch",
        "cls50": "50% of the channels in that level's class branch",
        "levels=p3_via_p4": "only at P3, from features that still pass through P4",
        "levels=p4_p5": "only at P4, P5, and",
        "imgsz=512": "512 px",
        "ghost": "GhostConv",
        "ghostv2": "GhostNetV2",
        "dcn": "deformable",
        "k3": "stem",
        "activation=relu": "with relu",
        "reg_max=4": "4 bins",
    }
    plans = [
        "6=w50_d1,p3=box25_cls50,levels=p3_via_p4",
        "0=w50_k3,activation=relu,reg_max=4",
        "levels=p4_p5,imgsz=512,1=ghost,2=ghostv2,4=dcn,5=custom2,7=w25",
    ]
    script = """async plans => {
        const { explainPlanCodes } = await import(new URL("views/glossary.js", plotly.src));
        return explainPlanCodes(plans).slice(1).map(({ term, definition }) => [term.children[0], definition]);
    }"""
    definitions = dict(page.evaluate(script, plans))
    assert definitions.keys() == expected_by_code.keys()
    for code, expected in expected_by_code.items():
        assert expected in definitions[code]
