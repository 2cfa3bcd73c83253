import io

import numpy as np
import torch
from PIL import ExifTags, Image

from mmsmile.apis.sources import convert_to_bgr, iterate_images


def test_transparent_arrays_and_pillow_images_are_composited_on_white():
    pixels = np.array([[[0, 0, 0, 0], [200, 20, 30, 255]]], np.uint8)
    for source in (pixels, pixels * np.uint16(257), Image.fromarray(pixels)):
        assert convert_to_bgr(source).tolist() == [[[255] * 3, [30, 20, 200]]]


def load_all(sources):
    errors = []
    return [image.pixels.tolist() for image in iterate_images(sources, errors.append)], errors


def test_encoded_bytes_and_tensors_give_the_pixels_of_the_array():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = io.BytesIO()
    Image.fromarray(pixels).rotate(90, expand=True).save(file, "PNG", exif=exif)
    encoded = file.getvalue()
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    sources = [encoded, bytearray(encoded), io.BytesIO(encoded), torch.from_numpy(pixels), tensor]
    sources += [(tensor / 255).requires_grad_(), tensor[None], [encoded]]
    for source in sources:
        assert load_all(source) == ([pixels[..., ::-1].tolist()], [])


def test_invalid_bytes_and_normalized_tensors_are_reported():
    images, errors = load_all([b"text", torch.full((3, 5, 7), -2.0), torch.zeros(2, 5, 7)])
    assert not images
    assert errors[0].startswith("An image of 4 encoded bytes is damaged")
    assert "values in [0, 1]" in errors[1]
    assert "shape (2, 5, 7)" in errors[2]
