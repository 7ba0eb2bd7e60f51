"""Each image is one pixel whose value is its number, so what is read shows where it came from."""

import io
import os
import random
import unicodedata
from functools import cache
from itertools import product

import pytest
from data_support import as_bytes, load
from PIL import Image

from fedseal import FedsealError

TRAIN = [
    "train",
    "Train",
    "training",
    "TRAINING",
    "train_set",
    "Training Data",
    "trainset",
    "seg_train",
]
TEST = ["test", "Testing", "val", "validation", "test_images", "TestSet", "eval", "dev", "holdout"]
CLASSES = ["cat", "Dog 2", "train", "test_tube", "valid", "é", "10", "9", "bullet train", "images"]
CLIENTS = ["site-1", "site-2", "site-10", "north", "test lab", "Zürich"]
LAYOUTS = {
    "splits": ("{split}/{label}", False),
    "unpacked in a folder": ("archive/data/{split}/{label}", False),
    "unpacked twice": ("{split}/{split}/{label}", False),
    "a folder of images in each class": ("{split}/{label}/images", False),
    "splits in classes": ("{label}/{split}", False),
    "classes alone": ("{label}", False),
    "clients alone": ("{client}/{label}", True),
    "clients and a test set": ("{client_or_test}/{label}", True),
    "splits in clients": ("{client}/{split}/{label}", True),
    "clients in splits": ("{split}/{client}/{label}", True),
}


@cache
def png(number):
    Image.new("L", (1, 1), 100 + number).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(root, places):
    for number, place in enumerate(places.split() if isinstance(places, str) else places):
        (root / place).mkdir(parents=True, exist_ok=True)
        (root / place / f"{number}.png").write_bytes(png(number))
    return root


def grid(*levels, copies=3):
    return ["/".join(names) for names in product(*map(str.split, levels))] * copies


def found(corpus, part):
    numbers = as_bytes(part).flatten() - 100
    return {int(number): corpus.class_names[label] for number, label in zip(numbers, part.labels)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_puts_each_image_in_its_class_split_and_client(tmp_path, layout):
    pattern, by_client = LAYOUTS[layout]
    for seed in range(20):
        chance, root = random.Random(seed), tmp_path / str(seed)
        train = chance.choice(TRAIN[:-1] if layout == "splits in classes" else TRAIN)
        test, labels = chance.choice(TEST), ["ant", *chance.sample(CLASSES, chance.randint(2, 3))]
        clients = chance.sample(CLIENTS, chance.randint(2, 3)) if by_client else ["", ""]
        rows = list(product(clients, (train, test), labels))
        places = [
            pattern.format(
                client=client,
                split=split,
                label=unicodedata.normalize(chance.choice(["NFC", "NFD"]), label)
                if layout == "splits"
                else label,
                client_or_test=client if split == train else test,
            )
            for client, split, label in rows
        ]
        write(root, places)
        for stray in ("__MACOSX/a", f"{places[0]}/.ipynb_checkpoints", f"{places[-1]}/@eaDir"):
            write(root, [stray])
        corpus = load(root, by_client)
        trained, tested = found(corpus, corpus.train), found(corpus, corpus.test)
        assert len(corpus.train) + len(corpus.test) == len(rows), places
        assert trained | tested == {at: row[2] for at, row in enumerate(rows)}, places
        if "split" in pattern or "test" in pattern:
            assert {rows[at][1] for at in tested} == {test}, places
            assert {rows[at][1] for at in trained} == {train}, places
        if by_client:
            owned = [found(corpus, corpus.train.subset(share)) for share in corpus.owners]
            owners = [tuple({rows[at][0] for at in share}) for share in owned]
            assert sorted(owners) == sorted(zip(clients)), places


@pytest.mark.parametrize(
    ("places", "message"),
    [
        (grid("lernen prüfen", "a b"), "name them train and test"),
        (grid("learn test", "a b"), "name them train and test"),
        (grid("north south", "a b"), "data.partition = 'folders'"),
        (grid("north south test", "a b"), "data.partition = 'folders'"),
        (grid("north south", "train test", "a b"), "data.partition = 'folders'"),
        (grid("north south", "train", "a b"), "data.partition = 'folders'"),
        (grid("north south", "images", "a b"), "data.partition = 'folders'"),
        (grid("train test", "north south", "a b"), "data.partition = 'folders'"),
        (grid("client_0", "a b") + grid("client_1", "c d"), "data.partition = 'folders'"),
        (grid("train1 train2 test", "a b"), "train1 and train2 may be the train set"),
        (grid("train test_a test_b", "a b"), "test_a and test_b may be the test set"),
        (grid("train prüfung", "a b"), "prüfung beside train"),
        (grid("train train_extra test", "a b"), "train_extra is named as training data"),
        (grid("masks thumbnails") + grid(".", copies=9), "Only 6 images.*9 are not"),
        (grid("training testing"), "train/CLASS"),
        (grid("training testing unsorted"), "train/CLASS"),
        (grid("val test", "a b"), "no training images"),
        (grid("train", "c0 c1") + grid("test", "C0 c1"), "lacks: 'C0'.*Did you mean 'c0'"),
        (grid("train", "a b") + grid("test", "a b c"), "lacks: 'c'"),
    ],
)
def test_an_unclear_layout_is_refused_by_cause(tmp_path, places, message):
    with pytest.raises(FedsealError, match=message):
        load(write(tmp_path, places))


@pytest.mark.parametrize(
    ("places", "message"),
    [
        (grid("north", "cat dog") + grid("south", "Cat dog"), "differently: 'Cat', 'cat'"),
        (grid("cat dog"), "CLIENT/CLASS/image.png were found in .*cat"),
        (grid("all", "north south", "a b"), "may not be classes"),
    ],
)
def test_unclear_clients_are_refused_by_cause(tmp_path, places, message):
    with pytest.raises(FedsealError, match=message):
        load(write(tmp_path, places), by_client=True)


def test_subfolders_of_a_class_are_merged_on_request(tmp_path):
    with pytest.raises(FedsealError, match=r"day, night.*data\.subfolders"):
        load(write(tmp_path, grid("cat dog", "day night")))
    assert load(tmp_path, subfolders="merge").class_names == ["cat", "dog"]


def test_nested_folders_that_share_no_name_are_not_guessed_at(tmp_path):
    write(tmp_path, grid("north", "cat dog") + grid("south", "Hund Katze"))
    with pytest.raises(FedsealError, match=r"may not be classes.*data\.subfolders"):
        load(tmp_path)
    assert load(tmp_path, subfolders="merge").class_names == ["north", "south"]


@pytest.mark.parametrize("splits", [".", "train test"])
def test_clients_with_no_class_in_common_are_refused_unless_kept(tmp_path, splits):
    write(tmp_path, grid("north", splits, "cat dog") + grid("south", splits, "Hund Katze"))
    with pytest.raises(FedsealError, match=r"no class in common.*'cat', 'dog'.*'Hund', 'Katze'"):
        load(tmp_path, by_client=True)
    assert len(load(tmp_path, by_client=True, unseen_classes="keep").class_names) == 4


@pytest.mark.parametrize("link", [grid("test", "a b c d"), grid("west", "b c")])
def test_a_test_set_or_a_third_client_shows_that_classes_differ(tmp_path, link):
    write(tmp_path, grid("north", "a b") + grid("south", "c d") + link)
    assert load(tmp_path, by_client=True).class_names == ["a", "b", "c", "d"]


def test_a_class_that_was_unpacked_into_its_own_name(tmp_path):
    assert load(write(tmp_path, grid("cat/cat dog/dog"))).class_names == ["cat", "dog"]


def test_spare_splits_may_hold_most_of_the_images(tmp_path):
    places = grid("train val trainval", "a b") + grid("test", copies=40)
    assert len(load(write(tmp_path, places)).train) == 6


def test_a_test_folder_beside_the_classes(tmp_path):
    corpus = load(write(tmp_path, "a a b test/a test/b"))
    assert found(corpus, corpus.test) == {3: "a", 4: "b"}


def test_images_that_are_left_out_are_counted(tmp_path, caplog):
    corpus = load(write(tmp_path, "train/a train/b val/a val/b test test extra/a ."))
    assert found(corpus, corpus.test) == {2: "a", 3: "b"}
    assert "4 images" in caplog.text and "2 in test" in caplog.text and "1 in extra" in caplog.text


def test_a_name_in_another_encoding_is_still_text(tmp_path):
    corpus = load(write(tmp_path, grid(os.fsdecode(b"caf\xe9 tea"))))
    assert corpus.class_names == ["caf\\xe9", "tea"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, [*grid("data", "a b"), "more"])
    (tmp_path / "data/a/more").symlink_to(tmp_path / "more")
    (tmp_path / "data/b/up").symlink_to(tmp_path / "data")
    corpus = load(tmp_path / "data")
    assert len(corpus.train) + len(corpus.test) == 7
