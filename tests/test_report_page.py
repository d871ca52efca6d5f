"""`kvscope report --html`, as Chromium reads it."""

import json
import re
from html.parser import HTMLParser

import pytest

from support.browser import rendered
from support.command import kvscope
from support.synthetic import Model, Simulation
from support.synthetic_ranks import Job, Ranks

HOSTILE_KEYS = ["</script>", "<script>document.title='run'</script>", '"><img src=x>', "&lt;"]


class Page(HTMLParser):
    """The elements of a document: each one's tag and attributes, and the text that it begins with."""

    def __init__(self, text):
        super().__init__()
        self.elements = []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, "text": "", **dict(attrs)})

    def handle_data(self, data):
        if self.elements and not self.elements[-1]["text"]:
            self.elements[-1]["text"] = data

    def texts(self, tag):
        return [element["text"] for element in self.elements if element["tag"] == tag]

    def of_class(self, name):
        return [element for element in self.elements if name in element.get("class", "").split()]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    keys = [(key, at % 2, 50_000) for at, key in enumerate(HOSTILE_KEYS)]
    model = Model(keys=keys, slow={"worker2": (100, 5)}, updates={HOSTILE_KEYS[1]: 10}, jitter_ms=0)
    kvscope("report", Simulation(model).write(directory / "traces"), "--html", directory / "report.html")
    return Page(rendered(directory / "report.html"))


def test_keys_stay_text(page):
    assert set(HOSTILE_KEYS) <= set(page.texts("td"))
    assert any(HOSTILE_KEYS[1] in text for text in page.texts("p"))
    assert page.texts("title")[0] == "kvscope report"


def test_it_loads_and_runs_nothing(page):
    assert page.texts("script") == []
    assert [element for element in page.elements if {"src", "href"} & set(element)] == []
    assert not any(word in page.texts("style")[0] for word in ("url(", "@import"))


def test_it_has_the_findings_the_charts_and_the_tables(page):
    assert page.texts("small") == ["1. slow_worker", "2. slow_update"]
    assert len(page.of_class("step")) == 40
    late = [tip.partition(":")[0] for tip in page.texts("title") if tip.endswith("late")]
    assert late == [f"worker2, step {step}" for step in range(5, 41, 5)]
    assert {"worker0", "server0", "server1"} <= set(page.texts("td"))


def page_of(job, directory, phase="data"):
    """The page and the JSON of a job, whose data phase has this name."""
    traces = Ranks(job).write(directory / "traces")
    for trace in traces.iterdir():
        trace.write_text(trace.read_text().replace('"name":"data"', f'"name":{json.dumps(phase)}'))
    printed = kvscope("report", traces, "--json", "--html", directory / "report.html").stdout
    return Page((directory / "report.html").read_text()), json.loads(printed)


def milliseconds(texts):
    return [float(text.split()[0].rstrip(",")) for text in texts]


def test_a_finding_shows_its_phase_its_onset_and_its_evidence(tmp_path):
    phase = HOSTILE_KEYS[2]
    job = Job(workers=2, steps=60, extra={"data": lambda rank, step: 30 * (rank == 1 and step > 30)})
    page, found = page_of(job, tmp_path, phase)
    [finding] = found["findings"]
    facts = dict(zip(page.texts("dt"), page.texts("dd"), strict=True))
    assert (facts["Node"], facts["Phase"], facts["From step"]) == (
        "worker1",
        phase,
        str(finding["from_step"]),
    )
    assert milliseconds(
        facts[name] for name in ("Mean step", "Median", "99th percentile", "Step if fixed")
    ) == (
        pytest.approx(
            [found["step_ms"], found["median_step_ms"], found["p99_step_ms"], finding["fixed_step_ms"]],
            rel=0.01,
        )
    )
    assert (
        [one["text"] for one in page.of_class("what")] == [one["what"] for one in finding["evidence"]] != []
    )
    [mark] = page.of_class("mark")
    first_long = next(one for one in page.of_class("step") if float(one["height"]) > 100)
    assert (mark["x"], len(page.of_class("onset"))) == (first_long["x"], 1)
    assert page.texts("img") == []
    assert phase in page.texts("th")
    assert "server" not in page.texts("th")


def test_a_workers_bar_has_its_phases_and_its_blocked_time(tmp_path):
    page, found = page_of(Job(workers=2, jitter=0, extra={"data": lambda rank, step: 30 * rank}), tmp_path)
    tips = [one["title"] for one in page.elements if "title" in one]
    assert [tip for tip in tips if tip.startswith("data")] == [
        f"data: {ms} ms" for ms in ("16.0", "1.00", "31.0")
    ]
    waits = milliseconds(tip.partition(": ")[2] for tip in tips if tip.startswith("waiting"))
    assert waits[1] == pytest.approx(found["workers"][0]["wait_ms"], rel=0.01)


def test_pauses_are_marked_in_their_steps(tmp_path):
    job = Job(steps=90, extra={"gc": lambda rank, step: 400 * (rank == 3 and step % 20 == 0)})
    page, _ = page_of(job, tmp_path)
    long = [one["x"] for one in page.of_class("step") if float(one["height"]) > 100]
    assert [one["x"] for one in page.of_class("mark")] == long
    assert len(long) == 4


@pytest.mark.parametrize(("steps", "verdict"), [(40, "clear"), (2, "inconclusive")])
def test_no_finding_is_not_always_an_all_clear(tmp_path, steps, verdict):
    page, _ = page_of(Job(steps=steps), tmp_path)
    assert [one["class"] for one in page.of_class("finding")] == [f"finding {verdict}"]


def test_among_many_workers_the_blamed_one_comes_first(tmp_path):
    extra = {
        "forward": lambda rank, step: 40 * (rank == 177),
        "optimizer": lambda rank, step: 2 * (rank == 201),
    }
    page, _ = page_of(Job(workers=256, steps=12, extra=extra), tmp_path)
    bars = [(one["text"], one["class"]) for one in page.of_class("node")]
    assert (bars[0], len(bars)) == (("worker177", "node blamed"), 9)
    assert ("worker201", "node") in bars
    assert [one["text"] for one in page.of_class("blamed") if one["tag"] == "text"] == ["worker177"] * 3
    assert {f"worker{rank}" for rank in range(256)} <= set(page.texts("td"))
    assert ["open" in one for one in page.elements if one["tag"] == "details"] == [False, False]

    printed = kvscope("report", tmp_path / "traces").stdout
    assert printed.count("the 1 blamed and the 8 most extreme of 256 workers") == 2
    assert re.findall(r"(?m)^ +(worker\d+) +\d", printed) == [node for node, _ in bars] * 2
    assert re.search(r"\n  compute .*\n    data .*\n    forward .*\n(    .*\n)+  transfer ", printed)


def test_the_page_may_not_replace_a_trace(tmp_path):
    traces = Simulation(Model(steps=6)).write(tmp_path / "traces")
    refused = kvscope("report", traces, "--html", traces / "server0.json", status=1)
    assert "server0.json: it is one of the traces" in refused.stderr
