"""Methods from the literature, evaluation, HTML reports and the anchor planner."""
