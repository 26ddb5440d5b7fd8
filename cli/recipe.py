"""`deixis recipe`."""

from deixis.cli import options as shared
from deixis.cli.console import say


def recipe(bundle: shared.Bundle) -> None:
    """Print a bundle's recipe as TOML, to edit and pass to `export --recipe`."""
    from deixis.calib.recipe_file import recipe_text

    say(recipe_text(bundle))
