"""The web UI's routes and state for corrections, questions, answers and the zones' status."""

from blepos.service.learning.corrections import CorrectionRecorder, CorrectionRequest
from blepos.service.learning.labels import LabelStore, RemoveLabelRequest
from blepos.service.learning.questions import AnswerRequest, QuestionAsker
from blepos.web.hooks import WebHooks


def add_label_routes(
    hooks: WebHooks, corrections: CorrectionRecorder, labels: LabelStore, questions: QuestionAsker
) -> None:
    """Add the routes to `hooks`, and keep the state keys `labels`, `question` and `zone_status`."""

    def publish_questions() -> None:
        hooks.feed.update_state(question=questions.question, zone_status=questions.zone_status)

    def publish_labels(*_: object) -> None:
        hooks.feed.update_state(labels=labels.list_summaries())

    add_route = hooks.server.add_json_route
    add_route("correct", CorrectionRequest, corrections.apply_correction)
    add_route("correct/undo", CorrectionRequest, corrections.undo_correction)
    add_route("labels/remove", RemoveLabelRequest, labels.remove_label)
    add_route("answer", AnswerRequest, questions.apply_answer)
    add_route("question/next", dict, questions.ask_now)
    hooks.feed.add_script("learning/correct.js")
    labels.on_change.append(publish_labels)
    questions.on_change, questions.keeps_zone_status = publish_questions, True
    publish_questions()
    publish_labels()
