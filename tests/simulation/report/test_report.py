import json
import re
import shutil

from support import cli, reachable, summary_of

from fedseal.simulation.experiment.directory import RunDirectory
from fedseal.simulation.experiment.reporting import view_of
from fedseal.simulation.report.headlines import headlines


def test_a_report_opens_with_the_answer_and_needs_no_other_file(robwe, sanitizer):
    for run, answers, charts in (
        (robwe, ["10 of 10 clients", "every tamperer"], ["Keys against models", "Q-Q plot"]),
        (
            sanitizer,
            ["4 of 4 clients", "None survives", "None in client"],
            ["Triggers", "Backdoors before and after"],
        ),
    ):
        page = (run / "report.html").read_text()
        assert all(answer in page.partition("<figure>")[0] for answer in answers)
        assert all(f'alt="{chart}"' in page for chart in [*charts, "Label mix", "Time and memory"])
        assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"} and "<script" not in page


def test_a_report_is_made_without_the_keys(sanitizer, tmp_path):
    copy = shutil.copytree(sanitizer, tmp_path / "run", ignore=shutil.ignore_patterns("keys"))
    assert not any(isinstance(item, bytes) for item in reachable(view_of(RunDirectory(copy))))


def test_runs_are_compared_and_names_stay_text(robwe, sanitizer, tmp_path):
    copy = shutil.copytree(robwe, tmp_path / "<i>$a^{$")
    summary = summary_of(copy) | {"classes": ["$\\oops$", "<b>", *"23456789"]}
    (copy / "summary.json").write_text(json.dumps(summary))
    assert cli("report", copy, sanitizer).exit_code == 0
    page = (copy / "comparison.html").read_text()
    assert "Personalised accuracy by round" in page and "Global accuracy by round" in page
    assert "&lt;i&gt;" in page and "<i>" not in page


def test_bad_news_is_said_plainly(robwe, sanitizer):
    def bad(summary):
        return " ".join(line.text for line in headlines(summary) if line.is_bad)

    assert bad(summary_of(robwe)) == bad(summary_of(sanitizer)) == ""
    assert "Tamperers missed" in bad(summary_of(robwe) | {"flagged": []})
    assert "A backdoor survives" in bad(summary_of(sanitizer) | {"asr_worst": 0.9})
    strong = {"fresh_search": {"success": 0.9, "is_strong": True}}
    assert "steers 90.0%" in bad(summary_of(sanitizer) | strong)
    everyone = [row | {"trigger_found": True} for row in summary_of(sanitizer)["clients"]]
    assert "reported wrongly: client 1" in bad(summary_of(sanitizer) | {"clients": everyone})
