from collections.abc import Callable
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin


@pytest.fixture
def write_files(tmp_path: Path) -> Callable[..., Path]:
    """Writes files under tmp_path, and returns it. An int stands for a 40x20 PNG, and equal ints give equal bytes."""

    def write_to_tmp_path(files: dict[str, str | bytes | int]) -> Path:
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, int):
                info = PngImagePlugin.PngInfo()
                info.add_text("number", str(content))
                Image.new("RGB", (40, 20)).save(path, "PNG", pnginfo=info)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path

    return write_to_tmp_path
