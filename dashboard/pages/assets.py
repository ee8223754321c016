"""The pages' static files. Plotly comes from its Python package, so a page loads nothing from the internet."""

import base64
import re
import zlib
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from fastapi import FastAPI, Request, Response

from ghostgraft.orchestrator.reporting.run_index import compute_digest

STATIC_DIRECTORY = Path(__file__).parent / "static"
STYLESHEETS = tuple(
    f"styles/{name}.css"
    for name in ("base", "controls", "components", "layout", "run_list", "results", "network", "detections")
)
RELATIVE_IMPORT = re.compile(r'(?<=\bfrom ")\.[^"]+(?=";)')

# Plotly writes style attributes. They cannot leak data, because no external source is allowed.
BASE_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'none'"
)
_SERVER_CONTENT_SECURITY_POLICY = (
    f"{BASE_CONTENT_SECURITY_POLICY}; script-src 'self'; connect-src 'self'; frame-ancestors 'none'"
)
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def get_plotly_path() -> Path:
    return Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))


def read_static_text(name: str) -> str:
    """Read the file `name`, a path relative to STATIC_DIRECTORY."""
    return (STATIC_DIRECTORY / name).read_text(encoding="utf-8")


def resolve_import(module_name: str, specifier: str) -> str:
    """Return the imported module's path relative to STATIC_DIRECTORY.

    Args:
        module_name: The importing module, relative to STATIC_DIRECTORY.
        specifier: The relative path in its import statement.
    """
    imported_path = (STATIC_DIRECTORY / module_name).parent / specifier
    return imported_path.resolve().relative_to(STATIC_DIRECTORY.resolve()).as_posix()


@cache
def list_modules(entry_module: str) -> tuple[str, ...]:
    """Return `entry_module` and its transitive imports."""
    names = [entry_module]
    for specifier in RELATIVE_IMPORT.findall(read_static_text(entry_module)):
        names += list_modules(resolve_import(entry_module, specifier))
    return tuple(dict.fromkeys(names))


def encode_data_url(media_type: str, content: bytes) -> str:
    """Return a base64 data URL of `content`, with the MIME type `media_type`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def add_asset_routes(app: FastAPI) -> None:
    """Serve index.html, and the other files under a content hash, so a browser caches them and never mixes versions."""
    modules = list_modules("app.js")
    content_by_name = {name: (STATIC_DIRECTORY / name).read_bytes() for name in (*modules, *STYLESHEETS, "icon.svg")}
    content_by_name["plotly.js"] = get_plotly_path().read_bytes()
    prefix = f"static/{compute_digest(*map(zlib.crc32, content_by_name.values()))}"

    links = [f'<link rel="stylesheet" href="{prefix}/{name}">' for name in STYLESHEETS]
    # Without preloading, each module would be requested only after its importer has arrived.
    links += [f'<link rel="modulepreload" href="{prefix}/{name}">' for name in modules]
    page = read_static_text("index.html").replace("STATIC", prefix)
    page = page.replace("<!-- styles and modules -->", "".join(links))

    _add_file_route(app, "/", page.encode(), "text/html", "no-cache")
    for name, content in content_by_name.items():
        media_type = _MEDIA_TYPES[Path(name).suffix]
        _add_file_route(app, f"/{prefix}/{name}", content, media_type, "max-age=31536000, immutable")


def _add_file_route(app: FastAPI, path: str, content: bytes, media_type: str, cache_control: str) -> None:
    headers = {"cache-control": cache_control, "content-security-policy": _SERVER_CONTENT_SECURITY_POLICY}

    async def send_file(request: Request) -> Response:
        return Response(content, headers=headers, media_type=media_type)

    app.add_route(path, send_file, include_in_schema=False)
