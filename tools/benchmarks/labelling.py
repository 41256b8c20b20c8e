"""Benchmarks of questions and motion sensors on 30 days of a household."""

import json
import time
from pathlib import Path

from blepos.storage.sample.reservoir import SegmentReservoir
from blepos.storage.sample.schema import StoredSample, write_sample
from blepos.storage.site import read_site
from blepos.training.inputs import TrainingRequest, read_dataset
from blepos.training.labelling.questions import choose_questions
from tools.benchmarks.commands import measure_command, print_result
from tools.common.household import DAY_S, FIRST_DAY, Household
from tools.common.motion_sensors import Family, write_motion, write_site
from tools.common.sites import create_house_site

_DAY_COUNT = 30


def benchmark_household(work_directory: Path) -> None:
    """Time the commands on a service's sample of two people's tags and nine sensors."""
    home, sample = Household(create_house_site()), SegmentReservoir()
    family = Family.simulate(home, _DAY_COUNT * DAY_S, person_count=2)
    family.tags["watch"] = family.movers[1]
    for day_s in range(0, _DAY_COUNT * DAY_S, DAY_S):
        for tag, track in family.tags.items():
            day = track._replace(start=FIRST_DAY + day_s, node=track.node[day_s : day_s + DAY_S])
            sample.add_segments(home.generate_segments(day, tag))
    site, recording, motion, labels = (
        work_directory / name for name in ("site.toml", "sample", "motion.csv", "labels.csv")
    )
    write_site(home, site)
    write_sample(recording, StoredSample(sample.segments))
    write_motion(family.simulate_sensors(30), motion)
    arguments = "--site", site, "--learn", recording, "--motion", motion
    usage = measure_command("questions", *arguments, "--count", 12, "--json")
    print_result("30 days, the command for 12 questions", usage)
    questions = map(json.loads, usage.output.splitlines())
    answers = (family.answer_question(q["tag"], q["from"], q["to"]) for q in questions)
    rows = (f"{tag},{start},{end},{zone or ''}\n" for tag, start, end, zone, _ in answers)
    labels.write_text(f"tag,from,to,zone\n{''.join(rows)}")

    request = TrainingRequest(recordings=[recording], labels=labels, motion=motion)
    dataset = read_dataset(request, read_site(site))
    assert dataset
    choose_questions(read_site(site), dataset, 1)  # loads the lazy imports
    start_s = time.process_time()
    choose_questions(read_site(site), dataset, 1)
    print_result("30 days, choosing one question", f"{time.process_time() - start_s:6.2f} s")
    options = "--labels", labels, "--output", work_directory / "model"
    print_result("30 days, training", measure_command("train", *arguments, *options))
