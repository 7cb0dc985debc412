import pytest

import pinwire

QUICK = ("bench", "--seconds", "0.05", "--ranks", "3")


def test_every_collective_is_timed_at_every_size(cli, tmp_path):
    outcome = cli(*QUICK, "--json", "--sizes", "8,300k", "--plot", tmp_path / "ranks.svg")
    assert (outcome.status, outcome.err, outcome.json["ranks"]) == (0, "", 3)
    rows = outcome.json["sizes"]
    assert [row.pop("bytes") for row in rows] == [12, 300 * 1024]
    assert all(len(row) == 5 and min(row.values()) > 0 for row in rows)
    assert "among 3 ranks" in (tmp_path / "ranks.svg").read_text()
    table = cli(*QUICK, "--sizes", "12k", PINWIRE_TRANSPORT="socket").out
    assert "12 KiB" in table and "reduce_scatter" in table


def test_wrong_values_end_the_run(cli):
    def break_a_collective():
        pinwire.Group.reduce_scatter = lambda group, array, out: group.barrier()

    outcome = cli(*QUICK, "--sizes", "1k", prepare=break_a_collective)
    assert "reduce_scatter of 1 KiB gave wrong values" in outcome.error(1)


@pytest.mark.parametrize("words", [["--ranks", "1"], ["--ranks", "2", "--device", "cuda:0"]])
def test_bad_options_are_refused(cli, words):
    assert "--ranks" in cli("bench", *words).error(2)
