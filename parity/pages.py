"""Fill one of this folder's HTML templates. Every value is escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from deixis.runtime.atomic import replacing


def write_page(path: Path, template: str, opening: str, **values: Any) -> None:
    text = Path(__file__).with_name(template).read_text(encoding="utf-8")
    html = Environment(autoescape=True, undefined=StrictUndefined).from_string(text).render(**values)
    with replacing(path) as partial:
        partial.write_text(f"{opening}\n{html}", encoding="utf-8")
