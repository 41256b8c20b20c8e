"""The HTML evaluation report, and the components that the planner's report shares."""

from blepos.research.report.evaluation import write_report

__all__ = ["write_report"]
