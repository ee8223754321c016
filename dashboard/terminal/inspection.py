"""A model's sites and options, as `inspect` prints them."""

from rich.console import RenderableType

from ghostgraft.dashboard.terminal.glossary import SITE_DEFINITION, explain_codes
from ghostgraft.dashboard.terminal.layout import create_table, group_lines
from ghostgraft.search_spaces.plan import Choice, Plan, Site, split_choice
from ghostgraft.search_spaces.space import Inspection


def render_inspection(inspection: Inspection) -> RenderableType:
    plan = Plan.parse(inspection.plan)
    titles = ["Site", "Kind", "Parameters", "GFLOPs", *(["Plan"] if plan else []), "Options"]
    table = create_table(*titles, left_aligned=["Kind", "Plan", "Options"], compact=True)
    available_choices: list[Choice] = []

    def add_site_row(site: Site, layer_cells: list[str], selected_option: str | None, options: list[str]) -> None:
        """Combined options, such as w50_d1, are not listed: the definitions under the table cover them."""
        choices = [] if selected_option == "removed" else [(site, option) for option in options]
        available_choices.extend(choices)
        atomic_options = [choice[1] for choice in choices if len(split_choice(choice)) == 1]
        plan_cells = [selected_option or ""] if plan else []
        table.add_row(str(site), *layer_cells, *plan_cells, " ".join(atomic_options))

    for layer in inspection.layers:
        add_site_row(layer.index, [layer.kind, f"{layer.params:,}", f"{layer.gflops:.3f}"], layer.option, layer.options)
    for site, options in inspection.sites.items():
        add_site_row(site, ["", "", ""], dict(plan).get(site), options)

    size = f"{inspection.params:,} parameters"
    if plan:
        size += f" ({inspection.params / inspection.baseline_params:.1%} of the baseline's)"
    definitions = explain_codes([*plan, *available_choices])
    return group_lines(table, SITE_DEFINITION, *definitions, f"{size}, {inspection.gflops:.2f} GFLOPs")
