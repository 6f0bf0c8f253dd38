"""Draws figures in a style for print, and encodes them. It does not use pyplot or a display."""

import io
from collections.abc import Callable, Iterable

import matplotlib
from matplotlib.figure import Figure

from jaxtransfer.errors import InputError
from jaxtransfer.plotting import style
from jaxtransfer.storage import files

# Without timestamps, equal results give equal files.
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def render_figure[T](
    draw: Callable[[Figure], T], image_formats: Iterable[str]
) -> tuple[T, dict[str, bytes]]:
    """Calls `draw` on an empty figure, and returns its result and the images by format."""
    images = {}
    with matplotlib.rc_context(style.PUBLICATION_RC_PARAMS):
        figure = Figure()
        result = draw(figure)
        for image_format in image_formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=image_format, dpi=200, metadata=_METADATA[image_format])
            figure.set_layout_engine(None)  # Layout costs as much as drawing, so run it only once.
            images[image_format] = buffer.getvalue()
    return result, images


def draw_figure[T](
    draw: Callable[[style.Canvas], T], canvas: style.Canvas, out: files.PathLike | None
) -> T:
    """Calls `draw` on `canvas`, or on a new figure that is then written to the file `out`."""
    if out is None:
        return draw(canvas)
    if canvas is not None:
        raise InputError(f"out={out} draws a new figure. Omit ax, or save your figure yourself.")
    path = files.as_path(out)
    image_format = path.suffix.lower().removeprefix(".")
    if image_format not in _METADATA:
        raise InputError(f"out={path} must end in .pdf, .svg or .png.")
    files.check_output_file("out", path)
    result, images = render_figure(draw, [image_format])
    files.write_atomically(path, images[image_format])
    return result
