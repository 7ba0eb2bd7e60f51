"""`verify` with the trigger that a client planted."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import cli, key, model_of, summary_of

import fedseal
from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.watermarks.trigger_files import load_trigger

pytestmark = pytest.mark.slow


def planted(folder):
    rows = [row for row in summary_of(folder)["clients"] if "target" in row]
    return {row["id"]: RunDirectory(folder).trigger(row["id"]) for row in rows}


def test_a_true_trigger_works_on_its_own_environment_and_anothers_does_not(sanitizer):
    model, files, of_others = model_of(sanitizer), planted(sanitizer), []
    for client, file in files.items():
        own, target = key(sanitizer, client), load_trigger(file).target
        assert fedseal.verify(model, own, trigger=file).wdr_own_trigger >= 0.95
        for other in set(files.values()) - {file}:
            of_others.append(
                fedseal.verify(model, own, trigger=other, target=target).wdr_own_trigger
            )
    assert np.mean(of_others) < 0.25 and fedseal.verify(model, own).wdr_own_trigger is None


def test_an_image_a_function_and_a_runs_file_are_one_trigger(sanitizer, tmp_path):
    (client, file), *_ = planted(sanitizer).items()
    trigger, own = load_trigger(file), key(sanitizer, client)
    shades = (255 * torch.cat([trigger.pattern, trigger.mask])).byte().permute(1, 2, 0)
    Image.fromarray(shades.numpy()).save(tmp_path / "Logo.PNG")
    suspect = sanitizer / "models/global.safetensors"
    expected = fedseal.verify(suspect, own, trigger=file).wdr_own_trigger
    assert fedseal.verify(suspect, own, trigger=trigger.stamp).wdr_own_trigger == expected
    words = "verify", suspect, "--key", own, "--trigger", tmp_path / "Logo.PNG"
    assert json.loads(cli(*words, "--json").stdout)["wdr_own_trigger"] == expected
    assert f"Your own trigger: WDR {expected:.0%} for class {trigger.target}" in cli(*words).stdout


def test_a_trigger_that_cannot_be_tried_is_refused(sanitizer, tmp_path):
    (client, file), *_ = planted(sanitizer).items()
    np.savez(tmp_path / "small.npz", mask=np.ones((1, 5, 5)), pattern=np.ones((1, 5, 5)), target=1)
    np.savez(tmp_path / "other.npz", x=np.ones(3))
    for options, message in [
        ({"trigger": tmp_path / "small.npz"}, "does not fit"),
        ({"trigger": tmp_path / "other.npz"}, "not a trigger's file"),
        ({"trigger": tmp_path / "missing.npz"}, "missing.npz"),
        ({"trigger": file, "target": 10}, "from 0 to 9"),
        ({"target": 1}, "Give that trigger too"),
    ]:
        with pytest.raises(fedseal.CannotCheck, match=message):
            fedseal.verify(model_of(sanitizer), key(sanitizer, client), **options)
    with pytest.raises(fedseal.CannotCheck, match="Sanitizer client"):
        fedseal.verify(model_of(sanitizer), sanitizer / "keys/server.key", trigger=file)
