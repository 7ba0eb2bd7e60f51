import numpy as np
import pytest
import torch
from data_support import IMAGES, LABELS, as_bytes, load, npz

from fedseal import FedsealError
from fedseal.simulation.data.reading import Reading

MASKS = IMAGES > 100


def with_pixel(images, value):
    images = images.copy()
    images[0, 0, 0] = value
    return images


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.int64, np.float16])
@pytest.mark.parametrize("shape", [(60, 28, 28), (60, 784)])
def test_zeros_and_ones_stay_zeros_and_ones(tmp_path, dtype, shape):
    corpus = load(npz(tmp_path, MASKS.astype(dtype).reshape(shape)))
    assert np.array_equal(corpus.train.inputs().reshape(MASKS.shape), MASKS)


@pytest.mark.parametrize("value", [1.25, -0.25])
def test_one_pixel_out_of_range_changes_no_other(tmp_path, value, caplog):
    corpus = load(npz(tmp_path, IMAGES / 255, x_train=with_pixel(IMAGES / 255, value)))
    assert np.array_equal(as_bytes(corpus.train)[:, 0], with_pixel(IMAGES, 255 * (value > 0)))
    assert np.array_equal(as_bytes(corpus.test)[:, 0], IMAGES)
    assert "clipped to [0, 1]" in caplog.text


@pytest.mark.parametrize(
    ("images", "white"),
    [
        (with_pixel(IMAGES / 255, 3), 1),
        (with_pixel(IMAGES / 255, 255), 1),
        (IMAGES / 255 / 255, 1 / 255),
        (IMAGES / 100, 2.55),
        (IMAGES / 255 * 16, 16),
        (IMAGES.astype(int) * 4, 1020),
    ],
    ids=["one pixel of 3", "one of 255", "divided twice", "to 2.55", "to 16", "to 1020"],
)
def test_an_unclear_scale_is_asked_for(tmp_path, images, white):
    with pytest.raises(FedsealError, match=r"x_train.*data\.pixel_max"):
        load(npz(tmp_path, images))
    assert np.array_equal(
        as_bytes(load(tmp_path / "own.npz", pixel_max=white).test)[1:, 0], IMAGES[1:]
    )


def test_parts_on_two_plain_scales_are_read_alike(tmp_path):
    for train, test in ((IMAGES, IMAGES / 255), (IMAGES / 255, 1.0 * IMAGES)):
        corpus = load(npz(tmp_path, train, x_test=test))
        torch.testing.assert_close(corpus.train.inputs(), corpus.test.inputs())


def test_a_depth_in_bits_is_shared_by_both_parts(tmp_path):
    deep = IMAGES.astype(np.uint16) * 16
    corpus = load(npz(tmp_path, deep, x_test=deep // 4))
    assert corpus.train.inputs().max() > 0.99 and 0.24 < corpus.test.inputs().max() < 0.25
    with pytest.raises(FedsealError, match="x_test would load nearly black"):
        load(npz(tmp_path, deep, x_test=deep // 16))


@pytest.mark.parametrize("images", [(IMAGES - 73.0) / 90, IMAGES / 255 - 0.5, IMAGES - 33.0])
def test_normalised_images_are_refused(tmp_path, images):
    with pytest.raises(FedsealError, match=r"data\.mean"):
        load(npz(tmp_path, images))


@pytest.mark.parametrize("bands", [1, 3, 4, 6, 13])
@pytest.mark.parametrize("width", [26, 28])
def test_bands_are_found_first_or_last(tmp_path, bands, width):
    first = np.stack([np.roll(IMAGES[..., :width], band, 0) for band in range(bands)], 1)
    for stored in (first, first.transpose(0, 2, 3, 1)):
        assert np.array_equal(as_bytes(load(npz(tmp_path, stored)).train), first)


def test_an_unclear_channel_axis_is_asked_for(tmp_path):
    cubes = IMAGES[:, 7:21].reshape(60, 7, 7, 8)
    with pytest.raises(FedsealError, match=r"7 channels or 8\. Set data\.channels"):
        load(npz(tmp_path, cubes))
    for channels, expected in (("first", cubes), ("last", cubes.transpose(0, 3, 1, 2))):
        assert np.array_equal(
            as_bytes(load(tmp_path / "own.npz", channels=channels).test), expected
        )


def test_rows_of_two_dtypes_are_read_alike_or_refused(tmp_path):
    rows = IMAGES.reshape(60, -1)
    for train, test in ((rows, rows / 255), (1.0 * rows, rows.astype(int))):
        corpus = load(npz(tmp_path, train, x_test=test))
        torch.testing.assert_close(corpus.train.inputs(), corpus.test.inputs())
    with pytest.raises(FedsealError, match="x_train holds bytes"):
        load(npz(tmp_path, rows, x_test=1.0 * rows))
    with pytest.raises(FedsealError, match="fit float32"):
        load(npz(tmp_path, rows * 1e300))


def test_test_classes_that_training_lacks_are_kept_on_request(tmp_path):
    with pytest.raises(FedsealError, match="lacks: '10'"):
        load(npz(tmp_path, y_test=LABELS + 1))
    assert len(load(tmp_path / "own.npz", unseen_classes="keep").class_names) == 11


@pytest.mark.parametrize("size", [[0, 0], [8, -1], [10**6, 10**6], [8], 8, "8x8", [8, 8, 3]])
def test_a_size_that_is_none_is_refused_by_name(size):
    with pytest.raises(FedsealError, match=r"size = .*height"):
        Reading.checked({"size": size})


def test_a_size_past_memory_is_refused():
    with pytest.raises(FedsealError, match="limit is 32 GB"):
        load("sample", size=[8000, 8000])


@pytest.mark.parametrize(
    ("scale", "settings", "message"),
    [
        (lambda rows: rows // 100, {}, "reach only 2"),
        (lambda rows: rows, {"size": [8, 8]}, "data.size resizes images"),
        (lambda rows: rows, {"pixel_max": 1}, "would clip nearly all"),
        (lambda rows: rows - 128.0, {"pixel_max": 255}, "from -128"),
    ],
)
def test_rows_that_would_be_misread_are_refused(tmp_path, scale, settings, message):
    with pytest.raises(FedsealError, match=message):
        load(npz(tmp_path, scale(IMAGES.reshape(60, -1))), **settings)


def test_a_white_that_saturates_one_part_is_refused(tmp_path):
    with pytest.raises(FedsealError, match=r"x_test reach about 255"):
        load(npz(tmp_path, IMAGES / 255, x_test=IMAGES), pixel_max=1)
