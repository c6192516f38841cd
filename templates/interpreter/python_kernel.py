"""Starts IPython's kernel, with the forms of results that E2B's code interpreter has."""

import sys
from collections.abc import Callable
from typing import Any

import orjson
from ipykernel.kernelapp import IPKernelApp
from IPython.core.formatters import BaseFormatter
from IPython.display import display
from PIL.Image import Image
from traitlets.config import Config

# A larger value is returned only as text.
MAX_TABLE_CELLS = 500_000
MAX_JSON_BYTES = 8 << 20


def as_json(value: object, **options: Any) -> Any:
    """Returns `value` in JSON's own types, or None if that is impossible or too large."""
    try:
        text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS, **options)
    except TypeError:
        return None
    return orjson.loads(text) if len(text) <= MAX_JSON_BYTES else None


def as_iso_time(value: Any) -> Any:
    """Converts the times of pandas, which orjson does not know. For any other value, this fails."""
    return value.isoformat()


def table_data(table: Any) -> Any:
    if table.size > MAX_TABLE_CELLS:
        return None
    columns = {str(name): column.tolist() for name, column in table.items()}
    return as_json(columns, default=lambda cell: cell.isoformat() if hasattr(cell, "isoformat") else str(cell))


def chart_data(figure: object) -> Any:
    from e2b_charts import chart_figure_to_dict

    try:
        return as_json(chart_figure_to_dict(figure), default=str) or None
    except Exception:
        # The library knows only some kinds of chart. The picture is returned in any case.
        return None


class LibraryFormatter(BaseFormatter):  # type: ignore[misc]
    """Describes the objects of one class, without importing its library. The usual registry of types will not do,
    because matplotlib's backend removes its figures from every formatter."""

    def __init__(self, module: str, class_name: str, describe: Callable[[Any], Any]) -> None:
        super().__init__()
        self.module = module
        self.class_name = class_name
        self.describe = describe

    def __call__(self, value: object) -> Any:
        kind = getattr(sys.modules.get(self.module), self.class_name, None)
        return self.describe(value) if kind and isinstance(value, kind) else None


def add_formatters(shell: Any) -> None:
    formatters = shell.display_formatter.formatters
    for kind in (dict, list):
        formatters["application/json"].for_type(kind, lambda value: as_json(value, default=as_iso_time))
    formatters["e2b/data"] = LibraryFormatter("pandas", "DataFrame", table_data)
    formatters["e2b/chart"] = LibraryFormatter("matplotlib.figure", "Figure", chart_data)


def display_saved_images() -> None:
    """Makes each picture that is saved under a file's name a result too, as with `savefig("chart.png")`."""
    save = Image.save

    def save_and_display(image: Image, target: Any, *arguments: Any, **options: Any) -> None:
        save(image, target, *arguments, **options)
        if isinstance(target, str):
            display(image)

    Image.save = save_and_display


def main() -> None:
    # The server's modules are in this script's folder, and would hide the user's own of the same names.
    del sys.path[0]
    config = Config()
    # The history is a file, which would have to be saved after each run.
    config.HistoryManager.enabled = False
    config.PlainTextFormatter.max_seq_length = 0

    app = IPKernelApp.instance(config=config)
    app.initialize()
    add_formatters(app.shell)
    display_saved_images()
    app.start()


if __name__ == "__main__":
    main()
