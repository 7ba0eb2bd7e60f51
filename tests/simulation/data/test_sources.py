import gzip
import hashlib
import pickle
import tracemalloc
import unicodedata
import zipfile
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from data_support import IMAGES, LABELS, load, npz
from PIL import Image
from support import run, sample, serving
from torchvision import datasets

from fedseal import FedsealError, sample_data
from fedseal.simulation.data import folders, sources
from fedseal.simulation.data.reading import Reading


def assert_is_the_sample(corpus):
    torch.testing.assert_close(corpus.train.inputs(), sample()[0][:60])
    assert corpus.train.labels.tolist() == corpus.test.labels.tolist() == LABELS.tolist()


def write_idx(folder, suffix=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for name, values in (("images-idx3", IMAGES), ("labels-idx1", LABELS.astype(np.uint8))):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            pack = gzip.compress if suffix else bytes
            (folder / f"{part}-{name}-ubyte{suffix}").write_bytes(pack(header + values.tobytes()))
    return folder


def write_images(folder, names, count=60):
    for at, (image, label) in enumerate(zip(IMAGES[:count], LABELS)):
        place = folder / names[label % len(names)]
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(place / f"{at}.png")


@pytest.mark.parametrize("test", [False, True])
def test_sample_data_is_what_the_simulator_reads_as_the_sample(test):
    corpus = sources.load("sample", Reading())
    part, (images, labels) = corpus.test if test else corpus.train, sample_data(test=test).tensors
    assert torch.equal(images, part.inputs()) and images.stride() == part.inputs().stride()
    assert torch.equal(labels, part.labels) and labels.dtype == torch.long


def test_the_sample_is_small_and_credited():
    assert sources.SAMPLE.stat().st_size < 5e6
    assert "Zalando" in sources.SAMPLE.with_name("LICENSE").read_text()
    assert len(sample()[1].unique()) == 10


@pytest.mark.parametrize(
    "images",
    [IMAGES, IMAGES[..., None], IMAGES[:, None], IMAGES / 255, 1.0 * IMAGES, IMAGES.astype(int)],
    ids=["NHW", "NHWC", "NCHW", "unit floats", "floats to 255", "wide integers"],
)
def test_images_in_any_layout_read_the_same(tmp_path, images):
    assert_is_the_sample(load(npz(tmp_path, images)))


@pytest.mark.parametrize(
    "labels",
    [LABELS + 1, 3 * LABELS, LABELS[:, None], np.eye(10)[LABELS], 1.0 * LABELS, LABELS.astype(str)],
    ids=["from 1", "gaps", "column", "one-hot", "floats", "text"],
)
def test_labels_in_any_form_read_the_same(tmp_path, labels):
    assert_is_the_sample(load(npz(tmp_path, labels=labels)))


def test_colour_is_the_same_channels_first_or_last(tmp_path):
    colour = np.stack([IMAGES, 255 - IMAGES, IMAGES // 2], 1)
    first = load(npz(tmp_path, colour)).train.inputs()
    assert torch.equal(first, load(npz(tmp_path, colour.transpose(0, 2, 3, 1))).train.inputs())


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES, LABELS[:50], "one row for every example"),
        (IMAGES, LABELS / 4, "fractions"),
        (IMAGES, 0 * LABELS, "same label"),
        (IMAGES, np.ones((60, 3)), "one-hot"),
        (IMAGES * np.nan, LABELS, "NaN"),
        (IMAGES - 128.0, LABELS, "data.mean"),
    ],
)
def test_bad_arrays_are_refused_by_cause(tmp_path, images, labels, message):
    with pytest.raises(FedsealError, match=message):
        load(npz(tmp_path, images, labels))


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files(tmp_path, suffix):
    assert_is_the_sample(load(write_idx(tmp_path, suffix)))
    file = tmp_path / f"train-images-idx3-ubyte{suffix}"
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(FedsealError, match="truncated"):
        load(tmp_path)


def test_idx_files_of_two_data_sets_are_not_chosen_between(tmp_path):
    for prefix in ("emnist-digits-", "emnist-letters-"):
        for file in list(write_idx(tmp_path).glob("t*")):
            file.rename(file.with_name(prefix + file.name))
    with pytest.raises(FedsealError, match="several data sets: emnist-digits"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own.npz", "not a readable .npz"),
        ("train-images-idx3-ubyte", "not IDX"),
        ("train-images-idx3-ubyte.gz", "not IDX"),
        ("train.bin", "limit of 2 GB"),
        ("data_batch_1", "limit of 2 GB"),
        ("a/0.png", "Cannot read the image"),
        ("val/val_annotations.txt", "too large"),
    ],
)
def test_a_huge_wrong_file_is_refused_without_being_read(tmp_path, name, message):
    if "idx" in name:
        write_idx(tmp_path, "")
    for folder in ("train", "val") if "val" in name else ("",):
        write_images(tmp_path / folder, ["a", "images"], 12)
    with (tmp_path / name).open("wb") as file:
        file.truncate(8 << 30)  # takes no room on the disk
    tracemalloc.start()
    try:
        with pytest.raises(FedsealError, match=message):
            load(tmp_path / name if name == "own.npz" else tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_an_archive_is_refused_by_its_names_and_headers(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for at in range(500):
            archive.writestr(f"cat/{at}.png", b"")
    with pytest.raises(FedsealError, match=r"and 494 more.*unpack its images"):
        load(tmp_path / "photos.zip")
    with zipfile.ZipFile(tmp_path / "own.npz", "w") as archive:
        for name in ("x_train", "y_train", "x_test", "y_test"):
            with archive.open(f"{name}.npy", "w") as file:
                shape = (8 << 20, 32, 32) if name[0] == "x" else (60,)
                header = {"descr": "u1", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(FedsealError, match="one row for every example"):
        load(tmp_path / "own.npz")
    with pytest.raises(FedsealError, match=r"Did you mean data\.source = .*own\.npz"):
        load(tmp_path)


def test_a_source_that_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(FedsealError, match=r"Did you mean 'own\.npz'"):
        load(npz(tmp_path).with_name("onw.npz"))
    with pytest.raises(FedsealError, match=r"data\.source"):
        load(tmp_path / ("long" * 100))


def test_a_damaged_npz_is_called_so(tmp_path):
    whole = npz(tmp_path).read_bytes()
    pixel = whole.index(IMAGES[0].tobytes())
    for content in (
        whole[:-99],
        whole.replace(b"28)", b"28("),
        whole[:pixel] + b"?" + whole[pixel + 1 :],
    ):
        (tmp_path / "own.npz").write_bytes(content)
        with pytest.raises(FedsealError, match="not a readable"):
            load(tmp_path / "own.npz")


def test_objects_in_an_npz_are_read_without_running_code(tmp_path):
    for labels in ([f"é{n}" for n in LABELS], [b"c%d" % n for n in LABELS], list(LABELS)):
        assert_is_the_sample(load(npz(tmp_path, labels=np.array(labels, object))))
    assert_is_the_sample(load(npz(tmp_path, labels=np.char.encode([f"é{n}" for n in LABELS]))))
    with pytest.raises(FedsealError, match=r"asks for builtins\.print"):
        load(npz(tmp_path, labels=np.array([print] * 60)))


def test_cifar_batches_are_read_without_running_code(tmp_path):
    rows = np.pad(IMAGES, ((0, 0), (2, 2), (2, 2)))[:, None].repeat(3, 1).reshape(60, -1)
    for name in ("data_batch_1", "test_batch"):
        (tmp_path / name).write_bytes(pickle.dumps({"data": rows, "labels": LABELS.tolist()}, 2))
    torch.testing.assert_close(load(tmp_path).train.inputs()[:, :1, 2:-2, 2:-2], sample()[0][:60])
    (tmp_path / "test_batch").write_bytes(pickle.dumps(print))
    with pytest.raises(FedsealError, match=r"asks for builtins\.print"):
        load(tmp_path)


def test_an_image_folder_as_people_keep_it(tmp_path):
    write_images(tmp_path / "train", ["robe", "écharpe"])
    write_images(tmp_path / "Test", ["robe", unicodedata.normalize("NFD", "écharpe")], 10)
    odd, picture = tmp_path / "train/robe", Image.fromarray(IMAGES[0])
    picture.convert("CMYK").resize((50, 31)).save(odd / "large.JPG")
    picture.convert("P").save(odd / "palette.GIF")
    picture.convert("RGBA").save(odd / "clear été.PNG")
    Image.fromarray(IMAGES[0].astype(np.uint16) * 257).save(odd / "deep.png")
    for stray in (".DS_Store", "robe/.DS_Store", "robe/._0.png", "robe/Thumbs.db", "notes.txt"):
        (tmp_path / "train" / stray).write_bytes(b"\0stray")
    corpus = load(tmp_path)
    assert corpus.class_names == ["robe", "écharpe"]
    assert corpus.train.inputs().shape == (64, 3, 28, 28) and len(corpus.test) == 10
    copies = (corpus.train.inputs() - sample()[0][0]).abs().amax((1, 2, 3)) < 1e-6
    assert copies.sum() == 4  # the original, and all but the JPEG
    (odd / "broken.png").write_bytes(b"no image")
    with pytest.raises(FedsealError, match=r"broken\.png"):
        load(tmp_path)


def test_a_folder_too_large_for_memory_gives_the_same_images(tmp_path, monkeypatch):
    write_images(tmp_path, "ab")
    held = load(tmp_path).train
    monkeypatch.setattr(folders, "_IN_MEMORY_BYTES", 0)
    streamed = load(tmp_path).train
    assert held.in_memory and not streamed.in_memory
    assert torch.equal(held.inputs(), streamed.inputs())


def test_a_folder_for_each_client(tmp_path):
    for site, count in (("site-10", 30), ("site-2", 20), ("test", 10)):
        write_images(tmp_path / "data" / site, "abcdefghij", count)
    data = {"source": tmp_path / "data", "partition": "folders"}
    summary = run(tmp_path / "run", {"data": data, "federation.clients": 2})
    assert [(c["samples"], c["verified"]) for c in summary["clients"]] == [(20, True), (30, True)]


def test_tiny_imagenet_from_its_usual_folder(tmp_path, monkeypatch):
    root = tmp_path / "tiny-imagenet-200"
    write_images(root / "train", ["n01/images", "n02/images"])
    write_images(root / "val", ["images"], 2)
    (root / "val/val_annotations.txt").write_text("0.png\tn02\t0\t0\r\n1.png\tn01\t0\t0\r\n")
    monkeypatch.setenv("FEDSEAL_DATA", str(tmp_path))
    corpus = load("tiny-imagenet")
    assert (len(corpus.train), corpus.test.labels.tolist()) == (60, [1, 0])
    (root / "val/val_annotations.txt").write_text("\ufeff0.png\tn02\n\n1.png;n01\n", "utf-8")
    with pytest.raises(FedsealError, match=r"Line 3 of .* is '1\.png;n01'"):
        load("tiny-imagenet")
    (root / "val/val_annotations.txt").write_text('"0.png"\t"n02"')
    assert load("tiny-imagenet").test.labels.tolist() == [1]
    (root / "val/val_annotations.txt").write_text("")
    with pytest.raises(FedsealError, match="is empty"):
        load("tiny-imagenet")
    for file in root.glob("val/images/*"):  # as scripts for ImageFolder leave it
        (root / "val/n02").mkdir(exist_ok=True)
        file.rename(root / "val/n02" / file.name)
    assert load("tiny-imagenet").test.labels.tolist() == [1, 1]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder from which torchvision downloads MNIST, over loopback."""
    served = write_idx(tmp_path / "served")
    files = [(f.name, hashlib.md5(f.read_bytes()).hexdigest()) for f in served.iterdir()]
    with serving(SimpleHTTPRequestHandler) as url:
        monkeypatch.chdir(served)
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"{url}/"])
        monkeypatch.setattr(datasets.MNIST, "resources", files)
        monkeypatch.setattr(sources, "SYSTEM_DATA", tmp_path / "system")
        monkeypatch.setenv("FEDSEAL_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served


def test_a_download_is_made_once(mirror):
    assert_is_the_sample(load("mnist"))
    for file in mirror.iterdir():
        file.unlink()
    assert_is_the_sample(load("mnist"))


def test_a_failed_download_says_what_to_put_where(mirror, tmp_path):
    (mirror / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(FedsealError, match="train-images-idx3-ubyte") as refusal:
        load("mnist")
    assert str(tmp_path / "cache/mnist") in str(refusal.value)
    write_idx(tmp_path / "cache/mnist")
    assert_is_the_sample(load("mnist"))
