"""`blepos evaluate`: score methods, or a trained model, on held-out data."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from blepos.cli.formatting import describe_dropped, format_table
from blepos.cli.options import (
    add_columns_argument,
    parse_non_negative_float,
    parse_non_negative_int,
    parse_positive_float,
)
from blepos.cli.survey_options import parse_parameter, track_progress
from blepos.core.identity import normalize_identity, redact_secrets
from blepos.core.method import Model
from blepos.core.settings import Settings
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.research.evaluation import tables
from blepos.research.evaluation.compare import Comparison, compare_methods
from blepos.research.evaluation.outcome import Outcome, Ranking, get_zone_scores
from blepos.research.evaluation.readings import filter_readings, find_anchor_index, reindex_anchors
from blepos.research.evaluation.search import ParameterSearch
from blepos.research.evaluation.splits import SPLITS
from blepos.research.evaluation.trial import Perturbation, Trial, build_trials
from blepos.research.methods.base import Method
from blepos.research.methods.recording import Recording
from blepos.research.methods.registry import METHODS, create_methods
from blepos.research.methods.served import ServedModel
from blepos.storage.dataset import Dataset
from blepos.storage.files import check_overwrite_allowed, write_atomically
from blepos.storage.model_file import read_model
from blepos.storage.site import read_site
from blepos.storage.survey.reader import read_labelled_data
from blepos.storage.tables.cells import CHANNEL_INDICES
lazy from blepos.research.report import write_report
lazy from blepos.research.report.document import resolve_report_path

_BASELINE_METHOD = "proximity"
_OUTPUT_OPTIONS = ("json", "predictions", "report", "jobs", "main")  # affect no metric
_MAX_FOLDS = 20
_MAX_GAIN_DB = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_repeatable = partial(add, action="append", default=[])
    add("surveys", nargs="+", type=Path, metavar="SURVEY", help="a table, or a folder of logs")
    add("--site", type=Path, help="the site's TOML file; zones alone, or a --model, need none")
    add_columns_argument(parser)
    add_repeatable("--tag", metavar="ID", help="repeats: use only this tag's readings")
    add_repeatable("--method", metavar="NAME", help=f"repeats: all, or {', '.join(METHODS)}")
    add("--model", type=Path, help="score this trained model, on data that it has not seen")
    add_holdout = parser.add_mutually_exclusive_group().add_argument
    add_holdout(
        "--split",
        choices=SPLITS,
        help="what is held out (points; for zones alone, stretches); time is the paper's",
    )
    add_holdout("--test", action="append", type=Path, metavar="FILE", help="test on this recording")
    add("--folds", type=_parse_fold_count, default=5, metavar="N", help="of the split (5)")
    add_repeatable(
        "--param",
        type=parse_parameter,
        metavar="NAME=VALUE",
        help="repeats: k=3, trees=40, delta=8",
    )
    add("--search", action="store_true", help="choose parameters by five folds of the training set")
    add(
        "--gain",
        type=_parse_gain_db,
        default=0.0,
        metavar="DB",
        help="make the tested tag this much louder",
    )
    add_repeatable("--drop-anchor", metavar="NAME", help="repeats: silence this anchor in the test")
    add(
        "--thin",
        type=parse_positive_float,
        metavar="S",
        help="keep one report in S seconds from each anchor",
    )
    add(
        "--channels", type=_parse_channel_list, metavar="LIST", help="use only these, such as 37,38"
    )
    add("--antennas", type=_parse_integer_list, metavar="LIST", help="use only these, such as 0,1")
    add(
        "--interval",
        type=parse_non_negative_float,
        default=Settings().interval_s,
        metavar="S",
        help="seconds between scored moments (0.5); 0 scores every advertisement",
    )
    add("--json", action="store_true", help="print a list with an object for each method")
    add("--predictions", type=Path, metavar="FILE", help="write each estimate and its truth as CSV")
    add("--report", type=Path, metavar="DIR", help="write a page of maps and charts")
    add(
        "--jobs",
        type=parse_non_negative_int,
        default=0,
        metavar="N",
        help="processes; 0 is one for each core",
    )
    add(
        "--seed",
        type=parse_non_negative_int,
        default=0,
        help="the same input and seed give the same errors",
    )


def main(options: argparse.Namespace) -> None:
    site, model = _load_site_and_model(options)
    create_methods(options.method, dict(options.param) if options.method else {})  # fail early
    _validate_output_paths(options)
    with ExitStack() as stack:
        file = options.predictions and stack.enter_context(write_atomically(options.predictions))
        survey = _read_survey(
            options.surveys, site, options, _should_use_zone_labels(options, site, model)
        )
        trials, split_description = _build_trials(options, site, survey)
        _validate_label_types(site, model, trials[0])
        comparison = _run_comparison(
            options, site, _select_methods(options, model, trials[0]), trials
        )
        if file:
            file.writelines(tables.encode_predictions_csv(site, comparison.outcomes))
    baseline = _evaluate_baseline(options, site, comparison, trials)
    title = f"{site.name}: {len(comparison.outcomes[0].truth):,} moments, {split_description}"
    if options.json:
        print(json.dumps([*_format_json(site, comparison)], indent=2))
    else:
        print(*_format_text(site, title, comparison.outcomes, baseline), sep="\n")
        if options.search:
            _print_selected_parameters(comparison)
    if options.report:
        report_path = write_report(
            *(options.report, site, options.site or options.model or Path()),
            *(survey, comparison.outcomes, title),
            baseline=baseline,
            refusals=[*comparison.describe_skipped_methods()],
            options=dict(_describe_options(options)),
        )
        print(f"Wrote {report_path}", file=sys.stderr)


def _load_site_and_model(options: argparse.Namespace) -> tuple[Site, Model | None]:
    """Return the site and the optional model; `--site` replaces the model's own site."""
    model = read_model(options.model) if options.model else None
    if not options.site:
        return model.site if model else Site("Home"), model
    site = read_site(options.site)
    try:
        return site, model and model.adapt_to_site(site)
    except ValueError as error:
        raise InputError(f"{options.site}: {error}, or leave out --site") from None


def _validate_output_paths(options: argparse.Namespace) -> None:
    """Reject invalid output paths before the evaluation, which can take minutes."""
    if options.report:
        resolve_report_path(options.report)
    if options.predictions:
        check_overwrite_allowed(
            options.predictions, tables.PREDICTIONS_HEADER_PREFIX, "a file of predictions"
        )


def _should_use_zone_labels(
    options: argparse.Namespace, site: Site, model: Model | None
) -> bool | None:
    """Return whether to use the zone labels (True) or the coordinates (False) of a survey.

    None selects whichever subset is larger.
    """
    requested_methods = [METHODS[name] for name in options.method if name != "all"]
    if requested_methods and all(method.needs_coordinates for method in requested_methods):
        return False
    is_zone_only = any(name.startswith("zones") for name in options.method) or (
        model and not model.has_coordinates
    )
    return True if is_zone_only and not site.zones else None


def _read_survey(
    paths: list[Path], site: Site, options: argparse.Namespace, by_zone: bool | None
) -> Dataset:
    """Read the surveys in `paths` as `train` does, and print what was ignored or dropped."""
    labelled = read_labelled_data(
        paths, site, partial(track_progress, "Reading"), options.tag, options.columns
    )
    by_zone = labelled.is_mostly_zones if by_zone is None else by_zone
    full_survey = labelled.to_zone_survey() if by_zone else labelled.to_coordinate_survey()
    survey = filter_readings(full_survey, options.channels, options.antennas)
    for line in [
        *(f"Ignored {reason}" for reason in survey.ignored),
        *describe_dropped(survey.dropped),
    ]:
        print(line, file=sys.stderr)
    return survey


def _build_trials(
    options: argparse.Namespace, site: Site, survey: Dataset
) -> tuple[list[Trial], str]:
    """Split `survey` into trials; return them and a description of the held-out data."""
    recording, interval_s = Recording.from_survey(survey), options.interval
    dropped_anchors = tuple(
        find_anchor_index(label, site, survey.anchors) for label in options.drop_anchor
    )
    stress = Perturbation(options.gain, dropped_anchors, options.thin or 0.0)
    if options.test:
        test_recording = Recording.from_survey(
            reindex_anchors(_read_survey(options.test, site, options, None), survey.anchors)
        )
        trials, split_description = (
            [Trial.from_recordings(recording, test_recording, interval_s, stress)],
            "a separate recording",
        )
    elif options.model and not options.method and not options.split:
        trials = [Trial.from_recordings(recording, recording, interval_s, stress)]
        split_description = "all of the data, which says nothing if the model was trained on it"
    else:
        split = options.split or ("points" if recording.has_coordinates else "stretches")
        fold_indices = SPLITS[split](recording, options.folds, options.seed)
        if fold_indices.min() == fold_indices.max():
            raise InputError("the survey is too short for any of it to be left out; survey longer")
        trials = build_trials(recording, fold_indices, interval_s, stress, split == "surveyor")
        split_description = f"split by {split}"
    perturbations = [f"gain {options.gain:+g} dB"] if options.gain else []
    perturbations += [f"a report in {options.thin:g} s"] if options.thin else []
    return trials, ", ".join(
        [split_description, *perturbations, *(f"without {name}" for name in options.drop_anchor)]
    )


def _validate_label_types(site: Site, model: Model | None, trial: Trial) -> None:
    """Reject a mix of coordinates and zone labels unless `site` has zone polygons."""
    sources = trial.training, trial.moments.recording, model or trial.training
    if not site.zones and len({source.has_coordinates for source in sources}) > 1:
        raise InputError(
            "coordinates and zones alone do not compare; give a --site with the zones' outlines"
        )


def _select_methods(
    options: argparse.Namespace, model: Model | None, trial: Trial
) -> dict[str, Method | ServedModel]:
    """Return the methods to evaluate by name, with `model` under the name "model"."""
    default_method = "forest" if trial.training.has_coordinates else "zones"
    names = options.method or [default_method] * (not model)
    if not (options.method or trial.moments.recording.has_coordinates):
        names.append(_BASELINE_METHOD)
    methods: dict[str, Method | ServedModel] = {**create_methods(names, dict(options.param))}
    return methods | ({"model": ServedModel(model)} if model else {})


def _run_comparison(
    options: argparse.Namespace,
    site: Site,
    methods: dict[str, Method | ServedModel],
    trials: list[Trial],
) -> Comparison:
    """Evaluate `methods` on `trials`. Raise InputError if no method gives a result."""
    fold_description = f"{len(trials)} fold{'s' * (len(trials) > 1)}"
    print(f"Evaluating {', '.join(methods)} on {fold_description}", file=sys.stderr, flush=True)
    search = ParameterSearch(options.split, dict(options.param)) if options.search else None
    progress_callback = partial(track_progress, "Evaluating")
    comparison = compare_methods(
        site, methods, trials, search, options.seed, options.jobs or -1, progress_callback
    )
    if not comparison.outcomes:
        raise InputError("\n".join(comparison.describe_skipped_methods()))
    for line in comparison.describe_skipped_methods():
        print(line, file=sys.stderr)
    return comparison


def _evaluate_baseline(
    options: argparse.Namespace, site: Site, comparison: Comparison, trials: list[Trial]
) -> list[Outcome]:
    """Return the strongest-anchor baseline that human-readable zone scores are shown with.

    The list is empty if it is not needed or is already in `comparison`.
    """
    is_human_readable = options.report or not options.json
    attempted_methods = {
        *comparison.skip_reasons,
        *(outcome.method for outcome in comparison.outcomes),
    }
    if (
        not (is_human_readable and comparison.outcomes[0].named)
        or _BASELINE_METHOD in attempted_methods
    ):
        return []
    return compare_methods(site, create_methods([_BASELINE_METHOD], {}), trials, jobs=1).outcomes


def _format_text(
    site: Site, title: str, outcomes: list[Outcome], baseline: list[Outcome]
) -> Iterator[str]:
    """Yield the error and zone tables of `outcomes` as text."""
    ranking, scores = Ranking.from_outcomes(outcomes), get_zone_scores(outcomes + baseline)
    yield f"{title}." + " Errors are in metres." * bool(ranking.outcomes)
    if ranking.outcomes:
        yield format_table(tables.build_error_table(site, ranking))
        yield from tables.describe_ranking(ranking)
    if methods_without_estimates := [
        outcome.method for outcome in outcomes if not outcome.compute_metrics(site)["answered"]
    ]:
        yield f"Gave no answer at all: {', '.join(methods_without_estimates)}."
    if scores:
        yield "\nZones, once a second. No answer counts as a wrong one."
        yield format_table(tables.build_zone_table(scores))
        method, score = next(iter(get_zone_scores(outcomes).items()))
        yield f"\nWhat {method} named in each zone:"
        yield format_table(tables.build_confusion_table(score))
        if score.calibration:
            yield f"\nHow often {method} was right, by the probability that it stated:"
            yield format_table(tables.build_calibration_table(score), text_columns=0)


def _format_json(site: Site, comparison: Comparison) -> Iterator[dict[str, object]]:
    """Yield a JSON object with the metrics or the error of each method in `comparison`."""
    ranking = Ranking.from_outcomes(comparison.outcomes)
    ranked = sorted(ranking.mean_m, key=ranking.mean_m.__getitem__) or [
        *get_zone_scores(comparison.outcomes)
    ]
    for outcome in comparison.outcomes:
        yield {
            "method": outcome.method,
            **outcome.compute_metrics(site),
            "common_mean_m": ranking.mean_m.get(outcome.method),
            "rank": ranked.index(outcome.method) + 1 if outcome.method in ranked else None,
            "rooms": outcome.named and outcome.named.score.to_json(),
            "parameters": outcome.parameters,
        }
    for name, reason in comparison.skip_reasons.items():
        yield {"method": name, "error": reason}


def _print_selected_parameters(comparison: Comparison) -> None:
    """Print the hyperparameters that the search selected in each fold."""
    for outcome in comparison.outcomes:
        for key in METHODS.get(outcome.method, Method).grid:
            values = " ".join(str(fold[key]).replace(" ", "") for fold in outcome.parameters)
            print(f"{outcome.method}: {key} in each fold: {values}")


def _describe_options(options: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Yield (option, value) pairs for the report.

    The report may be shared, so paths are reduced to file names and keys are hashed.
    """
    values = vars(options) | {
        "tag": [*map(normalize_identity, options.tag)],
        "param": [f"{name}={value}" for name, value in options.param],
    }
    for name, value in values.items():
        if name not in _OUTPUT_OPTIONS and (value or name in ("interval", "seed")):
            items = value if isinstance(value, list) else [value]
            formatted_items = (v.resolve().name if isinstance(v, Path) else str(v) for v in items)
            option = "survey" if name == "surveys" else f"--{name.replace('_', '-')}"
            yield option, "yes" if value is True else redact_secrets(", ".join(formatted_items))


def _parse_fold_count(text: str) -> int:
    if 2 <= (count := parse_non_negative_int(text)) <= _MAX_FOLDS:
        return count
    raise argparse.ArgumentTypeError(f"must be from 2 to {_MAX_FOLDS}")


def _parse_gain_db(text: str) -> float:
    try:
        if abs(gain_db := float(text)) <= _MAX_GAIN_DB:
            return gain_db
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not within {_MAX_GAIN_DB} dB of 0, such as -8")


def _parse_integer_list(text: str) -> list[int]:
    return [parse_non_negative_int(part.strip()) for part in text.split(",")]


def _parse_channel_list(text: str) -> list[int]:
    return [CHANNEL_INDICES.get(number, number) for number in _parse_integer_list(text)]
