"""The error against the number of moving tags on one coordinator, in the demo office.

python -m tools.accuracy.uart_congestion
"""

import math
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np

from blepos.core.method import Model
from blepos.core.pipeline import Pipeline
from blepos.core.records import Position
from blepos.receivers.rig.decoder import RigStreamDecoder
from blepos.sim.rig import simulate_site
from blepos.sim.source import ADVERTISING_INTERVAL_S
from blepos.storage.model_file import read_model

TAG_COUNTS = 1, 5, 10, 20, 30, 50, 100
TAG_SECONDS, MIN_DURATION_S = 1500, 60  # simulated for each row
SETTLE_S = 10
READS_PER_S = 50


def measure_table_row(model: Model, tag_count: int) -> str:
    """Score each tag's latest position once per second, so that gaps and latency count."""
    simulator, rig = simulate_site(model.site, tag_count), RigStreamDecoder(Counter())
    pipeline, seconds = Pipeline(model), max(TAG_SECONDS // tag_count, MIN_DURATION_S)
    latest: dict[str, Position] = {}
    errors_m, report_count, position_count = [], 0, 0
    for second in range(1, seconds + 1):
        times = (second - 1 + (read + 1) / READS_PER_S for read in range(READS_PER_S))
        received = [
            r
            for now in times
            for r in rig.extract_reports(rig.decode_messages(simulator.advance(now)), now)
        ]
        new_positions = [
            e for e in pipeline.push(received) + pipeline.advance(second) if type(e) is Position
        ]
        latest |= {position.tag: position for position in new_positions}
        report_count, position_count = (
            report_count + len(received),
            position_count + len(new_positions),
        )
        for tag, position in latest.items() if second > SETTLE_S else ():
            errors_m.append(
                math.dist((position.x or 0, position.y or 0), simulator.truth(tag, second)[:2])
            )
    loss_fraction = max(
        1
        - report_count
        / (tag_count * len(simulator.anchors) * seconds / fmean(ADVERTISING_INTERVAL_S)),
        0,
    )
    error = f"{np.mean(errors_m):.1f} / {np.percentile(errors_m, 95):.1f}"
    return (
        f"| {tag_count} | {loss_fraction:.0%} | {position_count / tag_count / seconds:.1f} | "
        f"{error} |"
    )


def main() -> None:
    model = read_model(Path(__file__).parents[2] / "models/demo/demo.model")
    print("| tags | reports lost | positions a second each | mean / 95th percentile, m |")
    for tag_count in TAG_COUNTS:
        print(measure_table_row(model, tag_count), flush=True)


if __name__ == "__main__":
    main()
