"""Opens the images that rows name, so that they look as they do in a viewer."""

import base64
import binascii
import hashlib
import io
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mmcot_ds.core.errors import InputError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_BASE64 = r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s]{20,}"  # how PNG, JPEG, GIF and WebP begin


@dataclass(frozen=True)
class ImageFile:
    origin: str  # the row, for messages
    source: Path | str | bytes  # a file, base64, or the bytes of a file

    def __str__(self) -> str:
        return f"{self.origin}: the image " + (f"'{self.source}'" if isinstance(self.source, Path) else "in the row")

    def stamp(self) -> list[int]:
        """Changes when the file does, without reading it."""
        if not isinstance(self.source, Path):
            return []
        try:
            found = self.source.stat()
        except (OSError, ValueError) as error:
            raise InputError(f"{self} can't be read: {getattr(error, 'strerror', error)}.") from None
        return [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]

    def read(self) -> bytes:
        try:
            if isinstance(self.source, Path):
                return self.source.read_bytes()
            if isinstance(self.source, bytes):
                return self.source
            return base64.b64decode("".join(self.source.rpartition(",")[2].split()), validate=True)
        except (OSError, ValueError, binascii.Error) as error:
            raise InputError(f"{self} can't be read: {getattr(error, 'strerror', error)}.") from None


def image_file(value: object, origin: str, folder: Path) -> ImageFile:
    """A path counts from the folder of the data file."""
    if isinstance(value, dict):  # as `datasets`, verl and OpenAI's messages have it
        value = next((value[key] for key in ("bytes", "path", "image", "url") if value.get(key)), value)
    if isinstance(value, bytes):
        return ImageFile(origin, value)
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{origin}: an image must be a path, bytes or base64, not {value!r:.100}.")
    if value.startswith(("http://", "https://")):
        raise InputError(f"{origin}: the image '{value}' is not fetched. Download it, and give its path.")
    if value.startswith("data:") or re.fullmatch(_BASE64, value):
        return ImageFile(origin, value)
    return ImageFile(origin, folder / Path(value.removeprefix("file://")).expanduser())


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def decode(data: bytes, subject: object = "An image", max_pixels: int | None = None) -> Image.Image:
    """As RGB, upright, with anything transparent over white."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(data), formats=_FORMATS)  # reads only the header
        if max_pixels is not None and image.width * image.height > max_pixels:
            raise InputError(
                f"{subject} has {image.width} x {image.height} pixels, and data.max_image_pixels is {max_pixels}."
            )
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:  # a camera's MPO holds previews
            raise InputError(f"{subject} has several frames. Give each as an image of its own.")
        return _as_rgb(ImageOps.exif_transpose(image))
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{subject} is above data.max_image_pixels, or PIL's own limit: {error}") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{subject} is damaged, or is none of {', '.join(_FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{subject} is damaged: {error}") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which PIL would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray((np.asarray(image).clip(0, 1) * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
