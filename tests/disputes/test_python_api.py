"""Whatever the commands of a dispute do, Python can."""

import pytest
import torch

import fedseal


def test_a_leak_is_issued_stamped_claimed_and_judged(tmp_path, authority):
    model = torch.nn.Linear(200, 100)
    torch.save(model.state_dict(), source := tmp_path / "model.pt")
    release = fedseal.issue(source, ["north", "south"], tmp_path / "keys", tmp_path / "copies")
    leaked, file = str(release.copies["south"]), str(tmp_path / "leak.claim")
    assert isinstance(fedseal.stamp(str(release.keys), authority.url), fedseal.Timestamp)

    assert not fedseal.claim(model, file, keys=release.keys)
    assert not fedseal.claim(leaked, file, keys=release.keys, recipients="north")
    assert not (tmp_path / "leak.claim").exists()
    filed = fedseal.claim(leaked, file, keys=release.keys, registry=release.keys / "registry.json")
    assert filed and filed.conclusive and filed.recipients == ("south",) and filed.reveals

    finding = fedseal.judge(file, torch.load(leaked), out=tmp_path / "finding.html")
    assert finding and finding.conclusive and "south" in (tmp_path / "finding.html").read_text()
    assert not fedseal.judge([file], model)
    with pytest.raises(fedseal.FedsealError, match="is not a finding"):
        fedseal.judge(file, leaked, out=source)
