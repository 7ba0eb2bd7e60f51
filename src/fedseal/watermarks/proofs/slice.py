"""A client's part of the common mark, which shows that its uploads were accepted."""

from typing import TYPE_CHECKING

from fedseal.errors import CannotCheck
from fedseal.statistics import CONCLUSIVE, THRESHOLD
from fedseal.watermarks.proofs.base import Findings, SupportingProof
from fedseal.watermarks.proofs.private_mark import PrivateMarkProof
from fedseal.watermarks.weight_mark import WeightMark

if TYPE_CHECKING:
    from fedseal.verification.examination import Examination


class SliceProof(SupportingProof[WeightMark]):
    """Counts the bits of a client's slice in the suspect's body."""

    name = "slice"
    reveals = "this client's slice"

    def work(self) -> int:
        return PrivateMarkProof(self.record, self.key).work()

    def report(self, examination: "Examination") -> Findings:
        try:
            found = examination.count(PrivateMarkProof(self.record, self.key))
            if found["p_value"] > THRESHOLD:
                examination.suspect.require_no_doubt()
        except CannotCheck:  # a head can be stolen without its body
            return {}
        rate, p_value = found["match_rate"], found["p_value"]
        shows = "shows" if found["unfitted_p_value"] <= CONCLUSIVE else "indicates"
        if p_value > THRESHOLD or found.get("shown_by_base"):
            shows = "does not show"
        remark = (
            f"Slice: {rate:.0%} of its bits match (p = {p_value:.2g}), which {shows} that "
            f"{self.key.owner} helped to train the body."
        )
        if found.get("shown_by_base"):
            remark += " The public model has those bits too."
        return {"slice_match_rate": rate, "slice_p_value": p_value, "remarks": (remark,)}

    def found_without_verdict(self, examination: "Examination") -> str:
        try:
            found = examination.count(PrivateMarkProof(self.record, self.key))
        except CannotCheck:
            return ""
        is_held = found["p_value"] <= THRESHOLD and not found.get("shown_by_base")
        return f"Its body does hold the slice of {self.key.owner}." if is_held else ""
