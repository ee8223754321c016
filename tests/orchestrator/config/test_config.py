from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ghostgraft import InputError
from ghostgraft.orchestrator.config.loading import apply_resume_settings, load_config
from ghostgraft.orchestrator.config.schema import SEARCH_SETTINGS, SETTING_FIELDS, ComparisonConfig

REQUIRED_SETTINGS = {"data": "data", "model": "yolov5n", "out": "run"}


def load_from_yaml(directory, text, **settings):
    (directory / "search.yaml").write_text(text, encoding="utf-8")
    return load_config(REQUIRED_SETTINGS | settings, directory / "search.yaml")


def test_flags_take_precedence_over_the_file(tmp_path):
    config = load_from_yaml(tmp_path, "imgsz: 320\nbatch: 8\nepochs:\n", imgsz=128, batch=None)
    assert (config.imgsz, config.batch, config.epochs) == (128, 8, None)


@pytest.mark.parametrize(
    "text",
    [
        "max_drop: 0.5\nearly_stopping: false\nseed: 10",
        "\ufeffmax-drop: 5e-1\r\nno-early-stopping: yes\r\nseed: 010\r\n",
        "---\n--max-drop: '.5'  # points\nearly-stopping: Off\nseed: 10.0",
        "Max-Drop:\t0.5\nearly_stopping: no\nSEED: 10\nstrategy: Progressive",
    ],
)
def test_variant_spellings_of_keys_and_values_are_equivalent(tmp_path, text):
    assert load_from_yaml(tmp_path, text) == load_config(
        REQUIRED_SETTINGS | {"max_drop": 0.5, "early_stopping": False, "seed": 10}
    )


@pytest.mark.parametrize("text", ["480,640", "480, 640", "480 640", "[480, 640]", "(480, 640)", "\n- 480\n- 640"])
def test_imgsz_takes_height_and_width(tmp_path, text):
    config = load_from_yaml(tmp_path, f"imgsz: {text}")
    assert config == load_config(REQUIRED_SETTINGS | {"imgsz": (480, 640)})
    assert load_config(config.model_dump(mode="json")).imgsz == (480, 640)


def test_threads_default_to_cpus_per_trial():
    assert load_config(REQUIRED_SETTINGS | {"cpus_per_trial": 4}).thread_count == 4
    assert load_config(REQUIRED_SETTINGS | {"cpus_per_trial": 4, "threads": 2}).thread_count == 2


def test_symlink_is_not_resolved_and_a_model_name_is_not_mistaken_for_a_directory(tmp_path):
    (tmp_path / "yolov5n").mkdir()
    (tmp_path / "data.yaml").symlink_to(__file__)
    config = load_from_yaml(tmp_path, "data: data.yaml\nmodel: yolov5n", data=None, model=None)
    assert (config.data, config.model) == (tmp_path / "data.yaml", "yolov5n")


def test_inputs_are_found_beside_the_file(tmp_path):
    (tmp_path / "2024").mkdir()
    (tmp_path / "best.pt").touch()
    config = load_from_yaml(tmp_path, "data: 2024\nmodel: best.pt", data=None, model=None)
    assert (config.data, config.model, config.out) == (tmp_path / "2024", str(tmp_path / "best.pt"), Path.cwd() / "run")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stratgy: optuna", "Unknown setting 'stratgy'. Did you mean 'strategy'"),
        ("epoch:", "Did you mean 'epochs'"),
        ("strategy: random", "'greedy' or 'optuna'"),
        ("max-drop: 1\nmax_drop: 2", "line 2: the key max_drop is set twice"),
        ("early_stopping: no\nno-early-stopping: yes", "line 2: early_stopping is set twice"),
        ("task: train", "'search' or 'compare'"),
        ("seeds: 2", "seeds is for `ghostgraft compare`"),
        ("task: compare\nstrategy: random", "'greedy' or 'optuna'"),
        ("max_drop: 0,5", "max_drop is '0,5'"),
        ("max_drop: nan", "finite"),
        ("epochs: yes", "epochs is 'yes'"),
        ("rounds: 0", "greater than or equal to 1"),
        ("gpus_per_trial: 2", "one GPU or on a share"),
        ("names: [a, b]", "goes after --data"),
        ("- imgsz", "should hold settings"),
        ("imgsz: [", "Cannot read"),
        ("imgsz: 640x480", "ambiguous.* 480,640 for a height of 480"),
        ("imgsz: [3, 480, 640]", "the height and the width"),
        ("imgsz: {height: 480, width: 640}", "the height and the width"),
        ("imgsz: 16,640", "greater than or equal to 32"),
        ("imgsz: 1,280", "greater than or equal to 32"),
        ("runtime: cuda\nprecision: int8", "does not support precision int8"),
        ("runtime: command", "requires benchmark_command"),
        ("benchmark_command: time {model}", "requires --runtime command"),
        ("runtime: command\nbenchmark_command: time", "must contain {model}"),
        ("confidence: 25", "less than 1"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_from_yaml(tmp_path, text)


KEYS = st.sampled_from([*SETTING_FIELDS, "no-early-stopping", "1", "~", "[a]"])


@given(st.lists(st.tuples(KEYS, st.text("01.-e[]{}:&*!~'ntrue /\0", max_size=6)), max_size=3))
def test_any_file_is_read_or_refused(tmp_path_factory, lines):
    try:
        config = load_from_yaml(tmp_path_factory.getbasetemp(), "\n".join(f"{key}: {value}" for key, value in lines))
    except InputError as error:
        assert str(error)
    else:
        assert type(config).model_validate_json(config.model_dump_json()) == config


def test_resuming_can_only_raise_the_budget():
    config = load_config(REQUIRED_SETTINGS | {"rounds": 2})
    assert apply_resume_settings(config, {"rounds": 3, "trials": None}) == load_config(
        REQUIRED_SETTINGS | {"rounds": 3}
    )
    assert apply_resume_settings(config, {"trials": 64}) == load_config(REQUIRED_SETTINGS | {"trials": 64})
    with pytest.raises(InputError, match="only raise"):
        apply_resume_settings(config, {"rounds": 1})
    with pytest.raises(InputError, match="keeps its seed"):
        apply_resume_settings(config, {"seed": 1})


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({}, ("full", "progressive", "latency")),
        ({"space": "ghost"}, ("ghost", "greedy", "params")),
        ({"strategy": "Greedy"}, ("ghost", "greedy", "params")),
        ({"protocol": "scratch"}, ("ghost", "greedy", "params")),
        ({"size_weight": 0.1}, ("ghost", "greedy", "params")),
        ({"strategy": "optuna"}, ("full", "optuna", "latency")),
        ({"space": "ghost", "max_latency": 3}, ("ghost", "greedy", "latency")),
        ({"space": {"options": ["ghost", "dcn"]}}, ("greedy", "params")),
        ({"space": {"exclude": [2]}}, ("progressive", "latency")),
    ],
)
def test_any_part_of_the_papers_method_implies_the_rest(settings, method):
    config = load_config(REQUIRED_SETTINGS | settings)
    assert (config.space, config.strategy, config.objective)[-len(method) :] == method
    assert load_config(config.model_dump()) == config


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, False),
        ({"size_weight": 0.06}, True),  # the default value, but chosen
        ({"deliver": "last"}, True),
        ({"protocol": "scratch"}, True),
        ({"space": {"options": ["ghost"]}}, True),
        ({"space": {"exclude": [2]}}, False),
    ],
)
def test_choice_of_the_paper_method_survives_serialization(settings, expected):
    config = load_config(REQUIRED_SETTINGS | {"strategy": "optuna", "objective": "flops"} | settings)
    submitted = load_config(config.model_dump(mode="json", exclude_unset=True))
    resumed = apply_resume_settings(config, {"trials": 5})
    assert [copy.uses_paper_method for copy in (config, submitted, resumed)] == [expected] * 3


def test_comparison_keeps_only_the_names_of_search_settings(tmp_path):
    config = load_from_yaml(tmp_path, "max_drop: 2\neffort: 1.0\nspace: ghost\nseeds: 2", task="Compare")
    assert isinstance(config, ComparisonConfig)
    assert config.ignored_settings == ("space", "max_drop")
    assert not config.model_dump().keys() & set(SEARCH_SETTINGS)
    assert load_config(config.model_dump(mode="json", exclude_unset=True)) == config


def test_resuming_can_change_max_latency_only_before_a_plan_is_tried():
    config = load_config(REQUIRED_SETTINGS | {"max_latency": 1})
    assert apply_resume_settings(config, {"max_latency": 5}, has_candidates=False).max_latency == 5
    with pytest.raises(InputError, match="ghostgraft select"):
        apply_resume_settings(config, {"max_latency": 5})


def test_resuming_a_comparison_can_only_add_seeds():
    config = load_config(REQUIRED_SETTINGS | {"task": "compare"})
    assert apply_resume_settings(config, {"seeds": 5}).seed_range == range(5)
    with pytest.raises(InputError, match="budget is 3 seeds"):
        apply_resume_settings(config, {"seeds": 2})
    with pytest.raises(InputError, match="neither rounds nor trials"):
        apply_resume_settings(config, {"rounds": 2})


def test_derived_field_is_not_a_setting():
    with pytest.raises(InputError, match="Unknown setting 'uses_paper_method'"):
        load_config({"data": "data", "model": "yolov5n", "out": "run", "uses_paper_method": True}, local=True)
