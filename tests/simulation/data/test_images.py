import struct
import zlib

import numpy as np
import pytest
from data_support import IMAGES, as_bytes, load, save
from PIL import Image

from fedseal import FedsealError
from fedseal.data import images
from fedseal.simulation.data import folders, image_reader

# The last is dark, and must stay so.
PICTURES = np.concatenate([IMAGES[:5], IMAGES[5:6] // 20])
WIDE = PICTURES.astype(np.uint16)


def write(folder, train, suffix=".png", test=None):
    for split, pictures in (("train", train), ("test", train if test is None else test)):
        for at, picture in enumerate(pictures):
            save(folder / split / "ab"[2 * at >= len(pictures)] / f"{at:03}{suffix}", picture)
    return folder


@pytest.mark.parametrize("in_memory", [1 << 30, 0], ids=["held", "streamed"])
@pytest.mark.parametrize(
    ("stored", "suffix"),
    [
        (WIDE, ".png"),
        (WIDE * 4, ".png"),
        (WIDE * 16, ".png"),
        (WIDE * 257, ".png"),
        (WIDE * 16, ".pgm"),
        ((WIDE * 16).astype(">u2"), ".tif"),
        (WIDE.astype(np.int32), ".tif"),
        (WIDE.astype(np.int32) << 23, ".tif"),
        (np.float32(WIDE / 255), ".tif"),
        (np.float32(WIDE), ".tif"),
    ],
    ids=["8 of 16", "10", "12", "16", "pgm", "big-endian", "int32", "31", "floats", "to 255"],
)
def test_any_depth_gives_the_same_pixels(tmp_path, monkeypatch, stored, suffix, in_memory):
    monkeypatch.setattr(folders, "_IN_MEMORY_BYTES", in_memory)
    corpus = load(write(tmp_path, stored, suffix))
    assert (as_bytes(corpus.train) == PICTURES[:, None]).all()
    assert (as_bytes(corpus.test) == PICTURES[:, None]).all()
    assert (np.asarray(images.open_image(tmp_path / f"test/a/000{suffix}")) == PICTURES[0]).all()


def test_masks_of_zero_and_one(tmp_path):
    corpus = load(write(tmp_path, np.uint8(PICTURES > 9)))
    assert np.array_equal(corpus.train.inputs()[:, 0], PICTURES > 9)


def test_a_deep_file_counts_wherever_it_is_among_many(tmp_path, monkeypatch):
    monkeypatch.setattr(image_reader, "_spread", lambda paths, *_: paths[:1])
    corpus = load(write(tmp_path, [PICTURES[0], *(WIDE[1:] * 16)]))
    assert np.array_equal(as_bytes(corpus.train)[:, 0], PICTURES)


def test_one_hot_pixel_does_not_darken_the_rest(tmp_path):
    stored = WIDE * 16
    stored[0, 0, 0] = 65535
    with pytest.raises(FedsealError, match=r"nearly black.*65535.*data\.pixel_max"):
        load(write(tmp_path, stored))
    assert np.array_equal(as_bytes(load(tmp_path, pixel_max=4095).train)[1:, 0], PICTURES[1:])


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (WIDE * 257, WIDE, "the test set would load nearly black"),
        (np.float32(WIDE) * 9, None, r"data\.pixel_max"),
        (np.int32(WIDE) - 1000, None, "from -1000"),
        (np.float32(WIDE) * np.nan, None, r"000\.tif holds NaN"),
        (0 * PICTURES, None, "all black"),
    ],
)
def test_values_of_no_clear_scale_are_refused(tmp_path, train, test, message):
    with pytest.raises(FedsealError, match=message):
        load(write(tmp_path, train, ".tif", test))


@pytest.mark.parametrize("factor", [1, 16])
def test_deep_colour_that_pillow_would_darken_is_refused(tmp_path, factor):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + (row * factor).repeat(3).astype(">u2").tobytes() for row in WIDE[0])
    header = b"IHDR" + struct.pack(">II5B", 28, 28, 16, 2, 0, 0, 0)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND"))
    content = b"\x89PNG\r\n\x1a\n" + b"".join(chunks)
    for file in write(tmp_path, PICTURES).rglob("*.png"):
        file.write_bytes(content)
    with pytest.raises(FedsealError, match="Colour files with 16 bits"):
        load(tmp_path)


def palette(alpha):
    image = Image.fromarray(alpha).convert("P")
    image.putpalette([0, 0, 0] * 256)
    image.info["transparency"] = bytes(range(256))
    return image


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (lambda alpha: np.dstack([0 * alpha] * 3 + [alpha]), 255 - PICTURES),
        (lambda alpha: np.dstack([0 * alpha, alpha]), 255 - PICTURES),
        (palette, 255 - PICTURES),
        (lambda alpha: np.dstack([0 * alpha + 255] * 3 + [alpha]), PICTURES),
        (lambda grey: np.dstack([grey] * 3 + [np.uint8(255) * (grey > 0)]), PICTURES),
    ],
    ids=["black ink", "grey and alpha", "palette", "white ink", "a cut-out keeps its colours"],
)
def test_a_drawing_in_the_alpha_channel_is_seen(tmp_path, draw, expected):
    corpus = load(write(tmp_path, [draw(picture) for picture in PICTURES[:5]]))
    assert (as_bytes(corpus.train) == expected[:5, None]).all()


@pytest.mark.parametrize("suffix", [".jfif", ".JPE", ".tga", ".pnm"])
def test_less_common_suffixes_are_read(tmp_path, suffix):
    corpus = load(write(tmp_path, PICTURES, suffix))
    assert np.abs(as_bytes(corpus.train)[:, 0] - PICTURES).mean() < 8
    assert corpus.recompressed == (suffix in (".jfif", ".JPE"))


def test_no_file_is_skipped_without_a_word(tmp_path, caplog):
    write(tmp_path, PICTURES)
    for name in ("000.heic", "notes.txt", ".DS_Store", "Thumbs.db"):
        (tmp_path / "train/a" / name).write_bytes(b"?")
    assert len(load(tmp_path).train) == 6
    assert "1 .heic" in caplog.text and "1 .txt" in caplog.text and ".db" not in caplog.text
    (tmp_path / "train/a/new.HEIC").write_bytes(b"?")
    with pytest.raises(FedsealError, match=r"new\.HEIC\. Convert"):
        load(tmp_path)
