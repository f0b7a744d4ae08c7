"""`tokenferry report` on simulated statistics: the straggler analysis, the page, and invalid files."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from simulated_run import make_arrival_times, make_statistics, write_statistics

from tokenferry._cli.main import main
from tokenferry._cli.report import formatting

LATE = {2: 0.02}


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.titles, self.texts = set(), set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))
        self.titles += [value for name, value in attributes if name == "title"]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def run_report(tmp_path, capsys, monkeypatch):
    """Writes the ranks' files, runs the report on their directory, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_report(ranks, *options, status=0):
        assert main(["report", str(write_statistics(tmp_path / "stats", ranks)), *options]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run_report


@pytest.mark.parametrize(
    ("size", "late", "headline"),
    [
        (1, {}, "There is no straggler."),
        (2, {1: 0.003}, "Rank 1 is the straggler."),
        (8, {5: 0.002}, "Rank 5 is the straggler."),
        (8, {2: 0.02, 6: 0.01}, "Rank 2 is the straggler."),
        (16, dict.fromkeys(range(8, 16), 0.02), "Ranks 8 to 15 on node1 are the stragglers."),
        (
            4,
            dict.fromkeys([0, 1, 3], 0.02),
            "There is no straggler. Most ranks are equally late, and keep rank 2",
        ),
    ],
)
def test_latest_ranks_are_stragglers(run_report, size, late, headline):
    assert run_report(make_statistics(make_arrival_times(size, late=late), ranks_per_host=8)).startswith(
        headline
    )


@pytest.mark.parametrize(("size", "rounds"), [(2, 4), (2, 30), (4, 15), (4, 400), (32, 30)])
def test_jitter_causes_no_false_positive(run_report, size, rounds):
    for seed in range(8):
        output = run_report(make_statistics(make_arrival_times(size, rounds, seed=seed)))
        assert output.startswith(("There is no straggler.", "No straggler can be named."))


def test_late_start_does_not_change_result(run_report):
    times = make_arrival_times(4)
    times[0, 1] += 30
    assert run_report(make_statistics(times)).startswith(
        "There is no straggler. One wait of 30 s for rank 1 stands out"
    )
    times[:, 3] += 0.02
    assert run_report(make_statistics(times)).startswith("Rank 3 is the straggler.")


def test_few_samples_are_inconclusive(run_report):
    assert run_report(make_statistics(make_arrival_times(4, 4, LATE))).startswith(
        "No straggler can be named."
    )
    paused_twice = make_arrival_times(4, jitter=1e-5)
    paused_twice[[50, 90], 1] += 0.08
    assert run_report(make_statistics(paused_twice)).startswith("No straggler can be named.")


def test_negligible_lateness_is_not_reported(run_report):
    assert "Waiting cost little" in run_report(
        make_statistics(make_arrival_times(4, late={2: 2e-5}, jitter=1e-6))
    )


@pytest.mark.parametrize(
    ("rows", "sentence"),
    [
        ([100, 100, 100, 100], "Load does not explain that: its experts got 1.00"),
        ([100, 100, 500, 100], "Load can explain that: its experts got 5.00"),
        ([100, 100, 110, 100], "Load explains at most a part of that"),
        ([600, 10, 500, 10], "but rank 0 was on time with at least as many"),
        ([0, 0, 9, 0], "It got all the rows"),
    ],
)
def test_lateness_is_compared_with_load(run_report, rows, sentence):
    assert sentence in run_report(make_statistics(make_arrival_times(4, late=LATE), rows))


def test_rank_without_file_is_analyzed_from_peer_counters(run_report):
    rank_files = [
        fields | {"masked": [2]} for fields in make_statistics(make_arrival_times(4)) if fields["rank"] != 2
    ]
    output = run_report(rank_files)
    assert output.startswith("There is no straggler.")
    assert "no statistics from rank 2" in output
    assert "Rank 2 had been masked" in output
    output = run_report(
        fields for fields in make_statistics(make_arrival_times(4, late=LATE)) if fields["rank"] != 2
    )
    assert output.startswith("Rank 2 is the straggler.")
    assert "its own waits are unknown" in output


def test_one_file_of_two_ranks_is_inconclusive(run_report):
    first, second = make_statistics(make_arrival_times(2))
    assert run_report([first]).startswith("No straggler can be named.")
    killed_before_first_round = second | {
        "rounds": 0,
        "waits": [0, 0],
        "waited_ns": [0, 0],
        "longest_wait_ns": [0, 0],
    }
    output = run_report([first, killed_before_first_round])
    assert output.startswith("No straggler can be named.")
    assert "no statistics from rank 1" in output


def test_incomplete_file_causes_no_false_positive(run_report):
    times = make_arrival_times(4, 2000)
    output = run_report([*make_statistics(times)[:3], make_statistics(times[:100])[3]])
    assert output.startswith("There is no straggler.")
    assert "rank 3 cover only 100 of 2,000 rounds" in output


def test_exchanges_are_summed_per_run(run_report, tmp_path):
    ranks = make_statistics(make_arrival_times(4, late={0: 0.5}), name="ff", started=1.7e9)
    for layer, late in enumerate([LATE, LATE, {1: 0.005}]):
        ranks += make_statistics(
            make_arrival_times(4, late=late), name=f"a{layer}", started=1.8e9 + layer / 10
        )
    output = run_report(ranks)
    assert output.startswith("Rank 2 is the straggler.")
    assert "1 of them has a straggler of its own" in output
    assert "the last of 2 runs" in output
    texts = ParsedPage(tmp_path / "report.html").texts
    assert [text[5] for text in texts if text.endswith("is the straggler.")] == list("22210")
    assert any(text.startswith("600 rounds") for text in texts)


def test_shrunk_group_is_analyzed_even_if_old_group_ends_later(run_report):
    old = make_statistics(make_arrival_times(4, 400, LATE), name="01d")
    new = make_statistics(make_arrival_times(3, 40, {0: 0.02}), started=1.8e9 + 1)
    assert run_report(old + new).startswith("Rank 0 is the straggler.")


def test_page_has_tooltips_per_pair_and_expert(run_report, tmp_path):
    times = np.zeros((40, 3))
    times[:, 2] = [0.5] + [0.1] * 39
    ranks = make_statistics(times, rows=[5, 0, 1234, 6, 7, 8])
    ranks[0] |= {"sent_bytes": [1, 2500, 3], "returned_bytes": [4, 5, 6_000_000]}
    output = run_report(ranks)
    page = ParsedPage(tmp_path / "report.html")
    assert output.startswith(" ".join(page.texts[page.texts.index("Rank 2 is the straggler.") :][:2]))
    assert {
        "rank 1 waited 4.4 s for rank 2: 40 waits, longest 500 ms",
        "expert 2 on rank 1: 1,234 rows",
        "rank 1: 1,240 rows",
        "rank 0 sent 2.5 kB to rank 1",
        "rank 0 got 6 MB from rank 2",
    } <= set(page.titles)


def test_page_of_large_job_is_small_and_shows_straggler(run_report, tmp_path):
    run_report(make_statistics(make_arrival_times(250, 30, {77: 0.02}), rows=np.arange(1024)))
    assert (tmp_path / "report.html").stat().st_size < 1.2e6
    titles = ParsedPage(tmp_path / "report.html").titles
    assert sum(" for rank 77:" in title for title in titles) == 63  # one in each row of cells
    assert "expert 1023 on rank 249: 1,023 rows" in titles


def test_exchange_without_rounds(run_report):
    ranks = make_statistics(np.zeros((1, 2)), rows=[0, 0])
    assert "No wait" in run_report(fields | {"rounds": 0} for fields in ranks)


def test_page_escapes_text_and_loads_no_resources(run_report, tmp_path):
    text = "</title></style><script>alert(1)</script><img src=\"x\" onerror='y'>&amp;é"
    ranks = make_statistics(make_arrival_times(4, late=LATE))
    for fields in ranks:
        fields |= {"host": f"{text}\x1b[2J\ud800{fields['rank']}", "dtype": text, "device": text}
    directory = write_statistics(tmp_path / '<img src="x">', ranks)
    output = run_report(ranks, str(directory), "--title", text)
    page = ParsedPage(tmp_path / "report.html")
    assert not page.tags & {"script", "img", "link", "a"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert not any("url(" in fragment or "@import" in fragment for fragment in page.texts)
    assert page.texts.count(text) == 3  # the window's title, the page's, and the device
    assert f"{text}\\x1b[2J\\ud8002" in page.texts
    assert any(str(directory) in fragment for fragment in page.texts)
    assert "\x1b" not in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_reencoded_files_give_same_page(run_report, tmp_path, encoding):
    expected = run_report(make_statistics(make_arrival_times(4, late=LATE)))
    page = (tmp_path / "report.html").read_bytes()
    for path in (tmp_path / "stats").iterdir():
        fields = json.loads(path.read_text())
        path.write_text(json.dumps(fields, indent=2, sort_keys=True), encoding, newline="\r\n")
    (tmp_path / "stats/c0ffee.rank0.json.tmp").write_text("{")
    (tmp_path / "stats/config.json").write_text("{}")
    assert run_report([]) == expected
    assert (tmp_path / "report.html").read_bytes() == page


@pytest.mark.parametrize(
    ("corruption", "cause"),
    [
        (b"", "is empty"),
        (b'{"format":"tokenferry-statistics","ver', "is truncated"),
        (b"\x1f\x8b\x08\xff", "is not text"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[1]", "is not a file of statistics"),
        (b'{"format":"tokenferry-statistics","version":1}', 'has no field "size"'),
        ({"version": 2}, "has version 2 of the format"),
        ({"rank": 4}, '"rank" is 4, but must be between 0 and 3'),
        ({"seconds": float("nan")}, '"seconds" is nan'),
        ({"host": 7}, '"host" is 7, but must be a string'),
        ({"waits": [1, 2]}, '"waits" has 2 entries, but must have 4'),
        ({"waited_ns": [0, -1, 0, 0]}, '"waited_ns" must contain only integers'),
        ({"sent_bytes": [0, "1", 0, 10**400]}, '"sent_bytes" must contain only integers'),
        ({"placement": [4] * 8}, '"placement" must contain only integers between 0 and 3'),
        ({"hidden": 32}, "but hidden is 32, not 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_has_path_and_cause(run_report, tmp_path, corruption, cause):
    ranks = make_statistics(make_arrival_times(4))
    path = write_statistics(tmp_path / "stats", ranks) / "c0ffee.rank1.json"
    path.write_bytes(
        corruption if isinstance(corruption, bytes) else json.dumps(ranks[1] | corruption).encode()
    )
    message = run_report([], status=1)
    assert message.startswith(f"tokenferry report: {path}: ")
    assert cause in message
    assert not (tmp_path / "report.html").exists()


def test_hidden_files_are_skipped(run_report, tmp_path):
    expected = run_report(make_statistics(make_arrival_times(4, late=LATE)))
    for name in ("._c0ffee.rank0.json", "._c0ffee.rank0.trace.json"):
        (tmp_path / "stats" / name).write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    (tmp_path / "stats/.#c0ffee.rank1.json").symlink_to("user@host.1234")
    assert run_report([]) == expected


def test_invalid_paths(run_report):
    assert "contains no file named" in run_report([], status=1)
    ranks = make_statistics(make_arrival_times(2))
    assert "nowhere: No such file" in run_report(ranks, "nowhere", status=1)
    assert "nowhere/page.html: No such file" in run_report(ranks, "-o", "nowhere/page.html", status=1)
    assert "stats: is a directory" in run_report(ranks, "-o", "stats", status=1)


def test_inputs_are_not_overwritten(run_report, tmp_path):
    path = write_statistics(tmp_path / "stats", make_statistics(make_arrival_times(2))) / "c0ffee.rank0.json"
    before = path.read_bytes()
    (tmp_path / "soft").symlink_to(path)
    (tmp_path / "hard").hardlink_to(path)
    for output_name in (str(path), "soft", "hard"):
        assert "is not overwritten" in run_report([], "-o", output_name, status=1)
    assert path.read_bytes() == before


def test_later_copy_of_file_is_used(run_report, tmp_path):
    times = make_arrival_times(4, late=LATE)
    expected = run_report(make_statistics(times))
    assert (
        run_report([], str(write_statistics(tmp_path / "then", make_statistics(times[:50]))), "stats")
        == expected
    )


def test_formatting():
    seconds = [4e-6, 0.0009996, 0.0123, 59.9, 7200, 4e6]
    assert list(map(formatting.format_duration, seconds)) == [
        "4 µs",
        "1 ms",
        "12.3 ms",
        "59.9 s",
        "2 h",
        "1,111 h",
    ]
    assert formatting.format_ranks([9, 0, 1, 4, 5, 6]) == "ranks 0, 1, 4 to 6 and 9"
    assert formatting.format_ranks(range(0, 40, 2)) == "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 12 more"


def test_concurrent_jobs_on_the_same_hosts_are_separate_runs(run_report):
    times = make_arrival_times(4, 200, LATE)
    jobs = [
        [fields | {"id": name, "pid": first_pid + fields["rank"]} for fields in make_statistics(times)]
        for name, first_pid in (("a", 100), ("b", 200))
    ]
    assert "the last of 2 runs" in run_report(jobs[0] + jobs[1])
