"""Floor plan images: accepted formats, and sanitisation of uploads."""

import io
import warnings
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from blepos.errors import InputError
from blepos.storage.files import reject_special_file

MAX_UPLOAD_BYTES = 20_000_000
MAX_UPLOAD_PIXELS = 50_000_000
MAX_SIDE_PIXELS = 3000  # of the stored image, which a phone must be able to render
THUMBNAIL_SIDE_PIXELS = 1200
NAME_PATTERN = "plan-" + "[0-9a-f]" * 8 + ".[pj][np]g"

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # not SVG, which can contain scripts

# MAX_UPLOAD_PIXELS is checked instead.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class PlanImage(NamedTuple):
    """An encoded image with its content-derived file name and its size in pixels."""

    name: str
    data: bytes
    width: int
    height: int


def sanitize_image(upload: bytes) -> PlanImage:
    """Re-encode `upload` with its EXIF orientation applied and all metadata removed.

    A photo's metadata can include its GPS location.
    """
    too_large_error = InputError(
        f"the picture has over {MAX_UPLOAD_PIXELS // 10**6} megapixels; shrink it"
    )
    try:
        with Image.open(io.BytesIO(upload), formats=_FORMATS) as image:
            if image.width * image.height > MAX_UPLOAD_PIXELS:
                raise too_large_error
            is_photo = image.format in ("JPEG", "MPO")
            image.draft(None, (MAX_SIDE_PIXELS // 2, MAX_SIDE_PIXELS // 2))
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # 16-bit greyscale, which `convert` would clip
                pixels = image.point(lambda intensity: intensity / 256).convert("L")
            else:
                pixels = image.convert("RGBA" if image.has_transparency_data else "RGB")
    except Image.DecompressionBombError:
        raise too_large_error from None
    except OSError, ValueError, SyntaxError:
        raise InputError("that is not a whole PNG, JPEG, WebP or GIF; choose another") from None
    pixels.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
    pixels.info.clear()
    pixels.save(output := io.BytesIO(), "JPEG" if is_photo else "PNG", quality=90)
    name = f"plan-{sha256(output.getvalue()).hexdigest()[:8]}.{'jpg' if is_photo else 'png'}"
    return PlanImage(name, output.getvalue(), *pixels.size)


def encode_thumbnail(path: Path, max_bytes: int) -> tuple[bytes, tuple[int, int]]:
    """Return the image at `path` as WebP data of at most `max_bytes`, and its original size.

    Raises `InputError` if `path` is not an image of at most MAX_UPLOAD_PIXELS.
    """
    try:
        reject_special_file(path)
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_UPLOAD_PIXELS:
                raise ValueError
            ImageOps.exif_transpose(image, in_place=True)
            original_size, side_pixels = image.size, THUMBNAIL_SIDE_PIXELS
            while True:
                image.thumbnail((side_pixels, side_pixels))
                image.save(output := io.BytesIO(), "WEBP", exif=b"", xmp=b"")
                if output.tell() <= max_bytes or side_pixels == 1:
                    return output.getvalue(), original_size
                side_pixels //= 2
    except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
        raise InputError(f"{path.name}: missing, too large, or not a picture") from None


def get_media_type(path: Path) -> str:
    """Return the MIME type of the image at `path`, or raise `InputError` if it is not an image.

    A site can name any file as its plan, and only images may be served.
    """
    try:
        with Image.open(path, formats=_FORMATS) as image:
            return Image.MIME[image.format or ""]
    except OSError, ValueError, Image.DecompressionBombError:
        raise InputError(f"{path.name}: missing, or not a picture") from None
