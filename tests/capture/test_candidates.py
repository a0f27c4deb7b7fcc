"""`kld` as a way to choose among quantisations: several candidates, errors and what it says."""

import json
import shutil
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from tests.capture.commands import capture, kld, tokenshard
from tests.capture.windows import IDS, WINDOWS
from tests.checkpoints import edit_weights, tiny_checkpoint
from tokenshard.capture import plot
from tokenshard.capture.report import Candidate, Report, Tally, spell_ids, window_stderr
from tokenshard.capture.statement import mean_with_error
from tokenshard.capture.windows import Window
from tokenshard.cli.kld_comparison import Comparison


@pytest.fixture(scope="module")
def w8a8(int8, tmp_path_factory):
    folder = shutil.copytree(int8, tmp_path_factory.mktemp("named") / "_$w8a8[red]$\x1b[2J")
    config = json.loads((folder / "config.json").read_text())
    group = config["quantization_config"]["config_groups"]["group_0"]
    group["input_activations"] = {"num_bits": 8, "strategy": "token", "dynamic": True}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_several_candidates_share_a_table_and_a_plot_though_some_fail(
    checkpoint, w8a8, reference, tmp_path
):
    nan = edit_weights(
        tiny_checkpoint(tmp_path / "nan"), lambda t: t["model.norm.weight"].fill_(float("nan"))
    )
    models = tmp_path / "missing", w8a8, nan, checkpoint
    files = "--json", tmp_path / "all.json", "--plot", tmp_path / "all.svg"
    run = tokenshard("kld", *models, "--reference", reference, *files)
    assert run.status == 1

    missing, quantised, broken, own = results = json.loads(files[1].read_text())
    assert [result["candidate"] for result in results] == list(map(str, models))
    assert "missing" in missing["error"] and "hold NaN" in broken["error"]
    assert quantised == kld(w8a8, "--reference", reference)
    assert quantised["size_bytes"] == (w8a8 / "model.safetensors").stat().st_size
    assert (quantised["rounds_activations"], own["rounds_activations"]) == (True, False)
    assert (quantised["left_out"], own["left_out"], own["max_kld"]) == ([], [], 0)
    alone = kld(w8a8, "--reference", reference, "--no-quantize-activations")
    assert alone["left_out"] == ["activations"] and alone["mean_kld"] < quantised["mean_kld"]

    rows = [line for line in run.out.splitlines() if line.startswith("/")]
    assert ["failed" in row for row in rows[:4]] == [True, False, True, False]
    assert mean_with_error(msgspec.convert(quantised, Report)) in rows[1]
    assert f"{len(IDS) - len(WINDOWS)} tokens in {len(WINDOWS)} windows" in run.out
    assert r"_$w8a8[red]$\x1b[2J rounds its activations" in run.out
    assert "\x1b" not in run.out + run.err + files[3].read_text()

    reports = msgspec.convert([quantised, own], list[Report])
    figure = plot.against_size(reports, [])
    point, _, (bar,) = figure.axes[0].containers[0]
    size, mean, error = (quantised[k] for k in ("size_bytes", "mean_kld", "mean_kld_window_stderr"))
    assert point.get_xydata().tolist() == [[size / 1e6, mean]]
    assert bar.get_segments()[0][:, 1] == pytest.approx([mean - error, mean + error])
    assert "Quantisation error only" in figure.get_supxlabel().replace("\n", " ")


def test_the_report_is_written_even_if_every_candidate_fails(reference, tmp_path):
    def spoil(tensors):
        tensors["model.norm.weight"].fill_(float("nan"))

    models = [edit_weights(tiny_checkpoint(tmp_path / name), spoil) for name in "ab"]
    run = tokenshard("kld", *models, "--reference", reference, "--json=-")
    assert run.status == 1
    assert ["hold NaN" in result["error"] for result in json.loads(run.out)] == [True, True]


def test_an_interrupted_run_keeps_the_candidates_that_are_done(
    checkpoint, int8, reference, monkeypatch
):
    measure = Comparison.of_model

    def interrupted(self, model):
        if model.name == str(int8):
            raise KeyboardInterrupt
        return measure(self, model)

    monkeypatch.setattr(Comparison, "of_model", interrupted)
    run = tokenshard("kld", checkpoint, int8, "--reference", reference, "--json=-")
    assert run.status == 1
    assert [result["candidate"] for result in json.loads(run.out)] == [str(checkpoint)]


def test_a_setting_that_no_candidate_can_take_is_reported_once(checkpoint, int8, reference):
    run = tokenshard("kld", checkpoint, int8, "--reference", reference, "--block-size=0")
    assert (run.status, run.out, run.err.count("block_size")) == (2, "", 1)


def test_rounding_is_not_passed_off_as_weight_error(checkpoint, reference):
    run = tokenshard("kld", checkpoint, "--reference", reference, "--numerics=fast")
    assert "Weight error and rounding" in run.out and "Weight error only" not in run.out


def test_the_error_matches_the_spread_of_means_when_positions_are_correlated():
    random, counts = np.random.default_rng(0), np.array([50] * 19 + [5])
    sums = counts * random.normal(size=(2000, 20)) + counts**0.5 * random.normal(size=(2000, 20))
    errors = np.array([window_stderr(text, counts) for text in sums])
    spread = (sums.sum(axis=1) / counts.sum()).std()
    assert (errors**2).mean() ** 0.5 == pytest.approx(spread, rel=0.05)
    assert window_stderr(np.array([3.0, 0]), np.array([7, 0])) is None


@pytest.mark.parametrize(
    ("mean", "error", "text"),
    [
        (0.0025974, 7.31e-5, "0.002597 ± 0.000073"),
        (3.261, 0.4, "3.26 ± 0.40"),
        (1.234e-12, 5e-14, "1.23e-12 ± 5.0e-14"),
        (0.25, None, "0.25"),
        (0.0, 0.0, "0"),
    ],
)
def test_a_mean_has_as_many_digits_as_its_error_allows(mean, error, text):
    assert mean_with_error(SimpleNamespace(mean_kld=mean, mean_kld_window_stderr=error)) == text


def test_the_plot_of_one_candidate_has_its_token_count_and_an_error_band():
    tally = Tally(min_context=1, worst=0, decode=spell_ids)
    for index, klds in enumerate(np.float32([[1, 5], [3, 9]])):
        names = "reference_logprob", "candidate_logprob", "reference_top", "candidate_top"
        tally.add(Window(index, np.arange(3), 3), dict.fromkeys(names, -klds) | {"kld": klds})
    figure = plot.one_candidate(tally.report("a", Candidate("b", "weights")), tally)
    band = figure.axes[1].collections[0].get_paths()[0].vertices
    assert set(map(tuple, band.tolist())) == {(1, 1), (1, 3), (2, 5), (2, 9)}
    assert "4 tokens in 2 windows" in figure.get_supxlabel()


@pytest.mark.parametrize("context", [2, 32])
def test_a_cache_that_holds_one_window_is_enough_and_the_log_ends(context, checkpoint, tmp_path):
    (tmp_path / "text.jsonl").write_text(json.dumps({"token_ids": IDS[: 2 * context + 2]}))
    folder, cache = tmp_path / "capture", "--num-kv-blocks=2"
    made = capture(checkpoint, tmp_path / "text.jsonl", folder, f"--context={context}", cache)
    last_only = f"--min-context={context - 1}"
    compared = tokenshard("kld", checkpoint, "--reference", folder, cache, last_only)
    for run in made, compared:
        assert run.status == 0 and "warning" not in run.err
        assert run.err.endswith(": 3 of 3 windows\n") and run.err.count("3 of 3") == 1
