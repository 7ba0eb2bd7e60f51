import pytest
import torch
from data_support import IMAGES, LABELS, load, npz
from support import run, shares
from torch.utils.data import TensorDataset

from fedseal import FedsealError
from fedseal.simulation.data.comparing import require_one_scale
from fedseal.simulation.data.own_datasets import from_datasets


@pytest.mark.parametrize("factor", [255, 50, 1 / 50])
def test_a_client_on_another_scale_is_refused_before_anything_is_written(tmp_path, factor):
    own = shares([20] * 4, torch.clone)
    own["datasets"][2].tensors[0].mul_(factor)
    with pytest.raises(FedsealError, match=r"in client 2.*data\.uneven_scales"):
        run(tmp_path, **own)
    assert not list(tmp_path.glob("[!.]*"))


def test_uneven_scales_are_kept_on_request(tmp_path):
    own = shares([20] * 4, torch.clone)
    own["datasets"][2].tensors[0].div_(50)
    assert run(tmp_path, {"data.uneven_scales": "keep", "federation.rounds": 1}, **own)["rounds"]


def test_a_test_set_on_another_scale_is_refused(tmp_path):
    rows = IMAGES.reshape(60, -1)
    with pytest.raises(FedsealError, match="255 in the test set, and only 1 in the training set"):
        require_one_scale(load(npz(tmp_path, rows / 255, LABELS, x_test=1.0 * rows)))


def test_each_of_several_inputs_is_compared():
    def rows(factor):
        return [((torch.ones(3), factor * torch.ones(2)), label) for label in (0, 1)]

    require_one_scale(from_datasets([rows(500), rows(500)], rows(500)))
    with pytest.raises(FedsealError, match="500 in client 0, and only 5 in client 1"):
        require_one_scale(from_datasets([rows(500), rows(5)], rows(500)))


def test_outliers_and_blank_examples_are_no_other_scale():
    torch.manual_seed(0)
    tables = [(2 * torch.randn(40, 3)).exp() for _ in range(50)]
    tables[0][0], tables[1][:30] = 1e9, 0
    *clients, test = (TensorDataset(table, torch.arange(40) % 2) for table in tables)
    require_one_scale(from_datasets(clients, test))
