"""How the races in fewer bits are judged."""

from tools.standings import Standing, conclude

ENGINES = ["acc-int8", "ov-int8", "ort-int8"]


def standing(ours, error):
    times = {"ov-int8": 6.0, "ort-int8": 900.0} | ({"acc-int8": ours} if ours else {})
    result = Standing(times, {"acc-int8": error} if ours else {})
    result.judge("int8", allowed_error=0.05)
    return result


def test_the_lead_is_over_the_fastest_peer(capsys):
    assert conclude({"a": standing(3.0, 0.01)}, ENGINES, at_least=1.5) == 0
    assert "| a | 3 (0.01) | 6 | 900 | 2.00 |" in capsys.readouterr().out
    assert conclude({"a": standing(3.0, 0.01)}, ENGINES, at_least=2.5) == 1


def test_an_inexact_or_missing_result_does_not_count(capsys):
    rows = {"a": standing(3.0, 0.01), "b": standing(1.0, 0.06), "c": standing(None, None)}
    assert conclude(rows, ENGINES, at_least=0) == 1
    printed = capsys.readouterr().out
    assert "6.00, inexact" in printed
    assert "2.00x the fastest peer on the 1 of 3 that count" in printed
