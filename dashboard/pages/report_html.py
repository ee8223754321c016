"""A self-contained HTML file that renders a run with the dashboard's modules, and needs no server."""

import base64
import hashlib
import html
import json
import re
from typing import Any

from ghostgraft.dashboard.pages.assets import (
    BASE_CONTENT_SECURITY_POLICY,
    RELATIVE_IMPORT,
    STYLESHEETS,
    encode_data_url,
    get_plotly_path,
    list_modules,
    read_static_text,
    resolve_import,
)
from ghostgraft.dashboard.pages.run_detail import build_run_detail, get_run_name
from ghostgraft.dashboard.pages.sample_images import read_sample_images
from ghostgraft.dashboard.pages.table_updates import truncate_error
from ghostgraft.orchestrator.config.schema import LOCAL_SETTINGS
from ghostgraft.orchestrator.reporting.summary import Summary
from ghostgraft.orchestrator.storage.run import Run
from ghostgraft.search_spaces.model_names import get_display_name

# A report is meant to be shared, so it omits the machine's paths and host names.
_PRIVATE_FIELDS: Any = {
    "summary": {
        "run": True,
        "model": True,
        "selection_failure": True,
        "deployment": {"path"},
        "progress": {"waiting"},
        "comparison": {"rows": {"__all__": {"model"}}},
    },
    "setup": {"config": {*LOCAL_SETTINGS, "target"}},
    "tables": {"__all__": {"columns": {"worker"}}},
}
# Paths and addresses inside errors and notes.
_LOCATION = re.compile(
    r"(?<![\w']')(?<=')(?:[A-Za-z]:|~)?[\\/][^']*(?=')"  # a quoted path
    r"|\w+://[^\s,]+"  # a URL
    r"|(?<![\w.)%'\]])(?:[A-Za-z]:|~)?[\\/][^\s'\",)]+"  # an unquoted path
    r"|(?<=ip=)[\w.:]+"  # an address in Ray's errors
)
_UNREDACTED_KEYS = ("classes", "weak_classes", "name")  # a class's name may contain a slash
_HARDWARE = re.compile(r"\((.+)\)$")  # in a host's description, after its name
_OMITTED_ERROR = "The error is omitted, because it may quote the benchmark command"

_PAGE_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="content-security-policy" content="{policy}; script-src data: {script_hashes}">
<title>{name} · ghostgraft report</title>
<link rel="icon" href="{icon}">
<style>{style}</style>
<div id="app"><noscript>This report needs JavaScript, which is turned off.</noscript></div>
<script type="application/json" id="run">{content}</script>
<script>{plotly}</script>
<script type="importmap">{import_map}</script>
<script type="module">{entry_point}</script>
</html>
"""


def render_report(run: Run, summary: Summary) -> str:
    """Return the HTML for `run`, whose summary is `summary`."""
    name = get_run_name(run)
    detail = build_run_detail(run, _anonymize_summary(summary))
    if summary.runtime == "command":
        errors = detail.tables["stages"].columns["error"]
        errors[:] = [error and _OMITTED_ERROR for error in errors]
    content = {
        "name": name,
        "model": get_display_name(run.manifest.config.model),
        "detail": _redact_locations(json.loads(detail.model_dump_json(exclude=_PRIVATE_FIELDS))),
        "samples": [json.loads(sample.model_dump_json()) for sample in read_sample_images(run)],
    }
    scripts = {
        "plotly": get_plotly_path().read_text(encoding="utf-8"),
        "import_map": json.dumps({"imports": {module: _inline_module(module) for module in list_modules("report.js")}}),
        "entry_point": 'import "report.js";',
    }
    return _PAGE_TEMPLATE.format(
        **scripts,
        policy=BASE_CONTENT_SECURITY_POLICY,
        script_hashes=" ".join(map(_hash_script, scripts.values())),
        name=html.escape(name),
        icon=encode_data_url("image/svg+xml", read_static_text("icon.svg").encode()),
        style="".join(map(read_static_text, STYLESHEETS)),
        content=json.dumps(content, separators=(",", ":")).replace("<", "\\u003c"),  # so no text can close the element
    )


def _anonymize_summary(summary: Summary) -> Summary:
    """Keep only the first line of the reason, since the rest may name hosts, and only the hardware of the host."""
    reason = None if summary.state == "interrupted" else truncate_error(summary.reason)
    if summary.state == "failed" and summary.runtime == "command":
        reason = _OMITTED_ERROR
    deployment = summary.deployment
    if deployment:
        hardware = _HARDWARE.search(deployment.host)
        deployment = deployment.model_copy(update={"host": hardware[1] if hardware else "an unnamed machine"})
    return summary.model_copy(update={"reason": reason, "deployment": deployment})


def _redact_locations(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {item_key: _redact_locations(item, item_key) for item_key, item in value.items()}
    if isinstance(value, list):
        return [_redact_locations(item, key) for item in value]
    if isinstance(value, str) and key not in _UNREDACTED_KEYS:
        return _LOCATION.sub("…", value)
    return value


def _inline_module(module_name: str) -> str:
    """Return the module as a data URL. That has no base path, so relative imports become keys of the import map."""
    source = RELATIVE_IMPORT.sub(lambda match: resolve_import(module_name, match[0]), read_static_text(module_name))
    return encode_data_url("text/javascript", source.encode())


def _hash_script(script: str) -> str:
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
