"""Files on the Hugging Face Hub, named `hf://ORG/REPO/FILE` or `hf://ORG/REPO@REVISION/FILE`."""

import re
from pathlib import Path

from jaxtransfer.errors import InputError, require_extra

_URL_PATTERN = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<file>.*[^/])")


def is_hub_url(source: object) -> bool:
    return isinstance(source, str) and source.startswith("hf://")


def download_file(url: str) -> Path:
    """Returns the path of the file in huggingface_hub's cache, downloading it if it has changed."""
    match = _URL_PATTERN.fullmatch(url)
    if not match:
        raise InputError(f"{url} must be hf://ORG/REPO/FILE or hf://ORG/REPO@REVISION/FILE.")
    with require_extra("hub", url):
        import huggingface_hub
    try:
        path = huggingface_hub.hf_hub_download(
            match["repo"], match["file"], revision=match["revision"]
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot download {url}: {' '.join(str(error).split())}") from error
    return Path(path)
