"""Pictures small enough to keep in the repository."""

import io

from PIL import Image


def save(figure, path, dpi=110):
    """Write a matplotlib figure as a PNG file with a palette, which takes a third of the space."""
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=dpi)
    Image.open(buffer).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
