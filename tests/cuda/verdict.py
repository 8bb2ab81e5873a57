"""The summary of run_offline.py: what went wrong, the figures, and how each mode stands against the targets."""

import collections
import json
import statistics

import watchdog

MODES = ("sync", "vmm")
ROWS = tuple(f"{prefix}-{mode}" for prefix in ("cuda", "cuda-busy", "cuda-4k", "cuda-16m") for mode in MODES)
TARGET_ROWS, TARGET_SPEEDUP = ROWS[:2], 10
# The other rows must be no slower than torch. A busy sender can at best tie with it, so a tie must survive noise.
TIE = 0.95
MOST_MEMORY_OVER_MODEL = 1.15


def faults(run):
    """Further rounds of the benchmark only use up the time that is left, so one that is cut off is no fault."""
    return {
        name: outcomes
        for name, outcomes in run.outcomes.items()
        if outcomes[0] not in watchdog.GOOD
        and not (outcomes == ["out of time"] and name.endswith(("round 2", "round 3")))
    }


def _medians(rounds):
    return [statistics.median(each[name] for each in rounds) for name in ("torch", "zerolink_mp")]


def _describe(row, rounds):
    theirs, ours = _medians(rounds)
    return (
        f"{row}: torch {theirs * 1e6:.0f} us a tensor, zerolink_mp {ours * 1e6:.0f} us, {theirs / ours:.2f}x "
        f"(target {TARGET_SPEEDUP if row in TARGET_ROWS else 1}x; rounds: {len(rounds)})"
    )


def _targets_met(mode, rounds, model):
    """By name. None for a target that was not measured."""
    met = dict.fromkeys([*(row for row in ROWS if row.endswith(mode)), "the model's memory", "the model's time"])
    for row in met.keys() & {row for row in rounds if rounds[row]}:
        theirs, ours = _medians(rounds[row])
        met[row] = theirs / ours >= (TARGET_SPEEDUP if row in TARGET_ROWS else TIE)
    if mode in model:
        met["the model's memory"] = model[mode]["used_over_model"] <= MOST_MEMORY_OVER_MODEL
        met["the model's time"] = model["torch"]["wall_us_a_tensor"] / model[mode]["wall_us_a_tensor"] >= TIE
    return met


def _count(run, tests):
    counts = collections.Counter(run.outcomes.get(test, ["not run"])[0] for test in tests)
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "none were collected"


def _judge(mode, run, rounds, model):
    met = _targets_met(mode, rounds, model)
    missed, unmeasured = ([name for name in met if met[name] is answer] for answer in (False, None))
    own = [test for test in run.tests if mode in test.partition("[")[2].rstrip("]").split("-")]
    return (
        f"ZEROLINK_CUDA={mode}: of its own tests {_count(run, own)}."
        + (f" It misses: {', '.join(missed)}." if missed else "")
        + (f" Not measured: {', '.join(unmeasured)}." if unmeasured else "")
        + ("" if missed or unmeasured else " It meets every target.")
    )


def summary(run, rounds, model_output):
    """Lines of text. The most important come last, where a log that is cut short still has them."""
    model_lines = [line for line in model_output.splitlines() if line.startswith("{")]
    model = {figures["way"]: figures for figures in map(json.loads, model_lines)}
    return [
        *(f"{', then alone '.join(outcomes)}: {name}" for name, outcomes in faults(run).items()),
        *model_lines,
        *(_describe(row, each) for row, each in rounds.items() if each),
        *(_judge(mode, run, rounds, model) for mode in MODES),
        f"Tests: {_count(run, run.tests)}",
    ]
