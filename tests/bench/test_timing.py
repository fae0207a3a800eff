import pytest

from bench import timing


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(timing, "settle", lambda: None)


def runner(seconds, turns, name="", **options):
    def burst(count):
        turns.append((name, count))
        return [seconds] * count

    return timing.Runner(seconds, None, burst, **options)


def test_solvers_take_turns_and_short_calls_warm_up_each_time():
    turns = []
    runners = {name: runner(3e-4, turns, name) for name in "ab"}
    samples = timing.interleave(runners, budget=1e-9, repeats=1000)
    assert turns == [("a", 33 + 250), ("b", 33 + 250)] * 4
    assert [len(times) for times in samples.values()] == [1000, 1000]


@pytest.mark.parametrize(
    ("seconds", "calls"), [(1e-6, 1000), (0.025, 20), (0.4, 3), (2, 2), (9, 1)]
)
def test_the_budget_sets_the_count_of_calls(seconds, calls):
    assert len(timing.interleave({"a": runner(seconds, [])}, budget=0.5)["a"]) == calls


def test_a_first_call_that_compiles_is_never_a_sample():
    slow_start = timing.Runner(9.0, None, lambda count: [0.1] * count, first_compiles=True)
    assert set(timing.interleave({"a": slow_start}, budget=0.5)["a"]) == {0.1}


def test_summary():
    summary = timing.summarise([1.0, 2.0, 3.0, 4.0, 15.0])
    assert summary == {"calls": 5, "mean": 5.0, "median": 3.0, "spread": 2.0}
