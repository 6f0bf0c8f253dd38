"""Encodes GIF and MP4 one frame at a time, so that memory does not grow with a video's length."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import IO

import numpy as np
from PIL import GifImagePlugin, Image, ImageChops

from jaxtransfer.errors import require_extra

type AddFrame = Callable[[np.ndarray], None]
"""Takes a uint8 image, grayscale `[rows, columns]`, or RGB or RGBA `[rows, columns, channels]`."""

type _AddImage = Callable[[Image.Image], None]

_MIN_LONG_SIDE_PIXELS = 400  # Smaller frames are upscaled by an integer factor.
_MIN_DELAY_CENTISECONDS = 2  # Browsers slow down a GIF with shorter delays.


def check_installed(suffix: str) -> None:
    """Raises an `InputError` if the encoder for `suffix` needs a missing extra."""
    if suffix == ".mp4":
        with require_extra("video", "MP4, unlike GIF,"):
            import av  # noqa: F401


@contextlib.contextmanager
def open_encoder(file: IO[bytes], suffix: str, frame_rate: Fraction) -> Iterator[AddFrame]:
    """Yields a function that encodes a frame into `file`, in the format of one of `SUFFIXES`."""
    size: tuple[int, int] | None = None

    def add_frame(frame: np.ndarray) -> None:
        nonlocal size
        image = Image.fromarray(frame).convert("RGB")
        size = size or image.size  # A video has the size of its first frame.
        add_image(image.resize(size))

    with _ENCODERS[suffix](file, frame_rate) as add_image:
        yield add_frame


def _get_scale_factor(image: Image.Image) -> int:
    return math.ceil(_MIN_LONG_SIDE_PIXELS / max(image.size))


def _upscale_image(image: Image.Image, factor: int) -> Image.Image:
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


@contextlib.contextmanager
def _open_gif_encoder(file: IO[bytes], frame_rate: Fraction) -> Iterator[_AddImage]:
    """Writes only the changed region of each frame. Pillow's `save` would buffer every frame."""
    timestamps = (round(100 * index / frame_rate) for index in itertools.count())
    delays = (
        max(end - start, _MIN_DELAY_CENTISECONDS) for start, end in itertools.pairwise(timestamps)
    )
    previous_image: Image.Image | None = None

    def add_image(image: Image.Image) -> None:
        nonlocal previous_image
        factor = _get_scale_factor(image)
        box = (0, 0, *image.size)
        if previous_image:
            box = ImageChops.difference(image, previous_image).getbbox() or (0, 0, 1, 1)
        patch = image.crop(box).quantize(method=Image.Quantize.MEDIANCUT)
        patch = _upscale_image(patch, factor)
        if not previous_image:
            file.writelines(GifImagePlugin.getheader(patch, info={"loop": 0})[0])
        offset = (box[0] * factor, box[1] * factor)
        chunks = GifImagePlugin.getdata(
            patch, offset, include_color_table=True, duration=10 * next(delays)
        )
        file.writelines(chunks)
        chunks.clear()  # Pillow references this list until the next garbage collection.
        previous_image = image

    yield add_image
    file.write(b";")  # The GIF trailer.


@contextlib.contextmanager
def _open_mp4_encoder(file: IO[bytes], frame_rate: Fraction) -> Iterator[_AddImage]:
    import av

    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", frame_rate, {"crf": "18", "preset": "veryfast"})
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"  # Every player supports it. It requires even dimensions.

        def add_image(image: Image.Image) -> None:
            image = _upscale_image(image, _get_scale_factor(image))
            if not codec.is_open:
                codec.width = image.width + image.width % 2
                codec.height = image.height + image.height % 2
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")))

        yield add_image
        container.mux(stream.encode(None))


_ENCODERS = {".gif": _open_gif_encoder, ".mp4": _open_mp4_encoder}
SUFFIXES = tuple(_ENCODERS)
