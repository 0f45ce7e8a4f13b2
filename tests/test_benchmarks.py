"""The benchmarks still run. Their times are not judged here."""

import reading
import scale
import scorer


def test_the_scorer_benchmark(capsys):
    scorer.main(["--size", "tiny", "--frames", "1", "--rounds", "1"])
    difference = capsys.readouterr().out.split("largest difference: ")[1].split()[0]
    assert float(difference) < scorer.TOLERANCE


def test_the_scale_benchmark():
    assert scale.measure(2000, 10).startswith("| 2,000 | 10 |")


def test_the_reading_benchmark():
    assert reading.measure(100) > 0
